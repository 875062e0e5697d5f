// Reduce-scatter between machines. ops/common/hierarchical.hpp has the scheme.
#pragma once

#include "ops/common/hierarchical.hpp"

namespace peerheap::ops::internode {

/// Reduces each rank's part of all ranks' arrays into that rank's `output`.
void reduce_parts(Hierarchical& steps, const Parts& parts, std::byte* output);

Choice reduce_scatter(CollectiveCall& call, const Checked& input, const Checked& output, const ShardSizes& shards,
                      int max_blocks);

}  // namespace peerheap::ops::internode
