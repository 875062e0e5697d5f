// All-gather, broadcast and all-to-all between machines. ops/common/hierarchical.hpp has the scheme.
#pragma once

#include "ops/common/hierarchical.hpp"

namespace peerheap::ops::internode {

/// Gives all ranks each rank's part. This rank's comes from `input`, which may be that part itself.
void gather_parts(Hierarchical& steps, std::byte* input, const Parts& parts);

Choice all_gather(CollectiveCall& call, const Checked& input, const Checked& output, const ShardSizes& shards,
                  int max_blocks);
Choice broadcast(CollectiveCall& call, const Checked& source, const Checked& data, int root, int max_blocks);
Choice all_to_all(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks);

}  // namespace peerheap::ops::internode
