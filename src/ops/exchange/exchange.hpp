// The collectives that only copy, as the bindings, the benchmarks and the fused operations call them.
#pragma once

#include "ops/common/collective_call.hpp"
#include "peerheap/collectives.hpp"

namespace peerheap::ops {

Choice all_gather(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                  const AllGatherOptions& options);
Choice broadcast(CollectiveCall& call, const ArrayRef& data, int root, const BroadcastOptions& options);
Choice all_to_all(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                  const AllToAllOptions& options);

}  // namespace peerheap::ops
