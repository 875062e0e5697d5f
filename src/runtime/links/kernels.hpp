#pragma once

#include "kernel/registry.hpp"
#include "runtime/links/ordering_kernel.hpp"
#include "runtime/links/timer.hpp"

namespace peerheap::kernel {

using LinkKernels = KernelList<LinkTimer, OrderingTest>;
PEERHEAP_REGISTER_KERNELS(LinkKernels)

}  // namespace peerheap::kernel
