#pragma once

#include "kernel/registry.hpp"
#include "ops/reduce_scatter/algorithms.hpp"

namespace peerheap::kernel {

using ReduceScatterKernels = ForAllTypes<ReduceScatterPush, ReduceScatter>;
PEERHEAP_REGISTER_KERNELS(ReduceScatterKernels)

}  // namespace peerheap::kernel
