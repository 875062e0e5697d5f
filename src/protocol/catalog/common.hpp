#pragma once

#include "protocol/barrier.hpp"
#include "protocol/catalog.hpp"
#include "protocol/local.hpp"

namespace peerheap::protocol {

using CommonKernels = Join<KernelList<Barrier, CopySlabs, Poison>, InGeneralForm<ReduceSlabs>>;
PEERHEAP_REGISTER_KERNELS(CommonKernels)

}  // namespace peerheap::protocol
