#pragma once

#include "kernel/registry.hpp"
#include "runtime/links/timer.hpp"

namespace peerheap::kernel {

using LinkKernels = KernelList<LinkTimer>;
PEERHEAP_REGISTER_KERNELS(LinkKernels)

}  // namespace peerheap::kernel
