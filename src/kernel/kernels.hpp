#pragma once

#include "kernel/barrier.hpp"
#include "kernel/local.hpp"
#include "kernel/registry.hpp"

namespace peerheap::kernel {

using CommonKernels = Join<KernelList<Barrier, CopySlabs, Poison>, Unspecialized<ReduceSlabs>>;
PEERHEAP_REGISTER_KERNELS(CommonKernels)

}  // namespace peerheap::kernel
