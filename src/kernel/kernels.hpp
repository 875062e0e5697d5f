#pragma once

#include "kernel/barrier.hpp"
#include "kernel/local.hpp"
#include "kernel/registry.hpp"

namespace peerheap::protocol {

using CommonKernels = Join<KernelList<Barrier, CopySlabs, Poison>, InGeneralForm<ReduceSlabs>>;
PEERHEAP_REGISTER_KERNELS(CommonKernels)

}  // namespace peerheap::protocol
