#pragma once

#include "kernel/registry.hpp"
#include "ops/reduce_scatter/algorithms.hpp"
#include "ops/reduce_scatter/pipelined.hpp"

namespace peerheap::kernel {

using ReduceScatterKernels = ForAllTypes<ReduceScatterPush, ReduceScatter, PipelinedReduce>;
PEERHEAP_REGISTER_KERNELS(ReduceScatterKernels)

}  // namespace peerheap::kernel
