// Reduce-scatter, as the bindings, the benchmarks and the fused operations call it.
#pragma once

#include "ops/common/collective_call.hpp"
#include "peerheap/collectives.hpp"

namespace peerheap::ops {

Choice reduce_scatter(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                      const ReduceScatterOptions& options);

}  // namespace peerheap::ops
