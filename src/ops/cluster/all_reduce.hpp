// All-reduce and reduce between machines. ops/cluster/two_levels.hpp has the scheme.
#pragma once

#include "ops/cluster/two_levels.hpp"

namespace peerheap::ops::across {

Choice all_reduce(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks);
Choice reduce(CollectiveCall& call, const Checked& input, const Checked& output, int root, int max_blocks);

}  // namespace peerheap::ops::across
