// All-reduce and reduce, as the bindings, the benchmarks and the fused operations call them.
#pragma once

#include "ops/all_reduce/plan.hpp"
#include "ops/common/collective_call.hpp"

namespace peerheap::ops {

AllReducePlan plan_all_reduce(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                              const AllReduceOptions& options);
void all_reduce(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                const AllReduceOptions& options);
Choice reduce(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output, int root,
              const AllReduceOptions& options);

}  // namespace peerheap::ops
