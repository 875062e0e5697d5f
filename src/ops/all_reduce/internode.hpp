// All-reduce and reduce between machines. ops/common/hierarchical.hpp has the scheme.
#pragma once

#include "ops/common/hierarchical.hpp"

namespace peerheap::ops::internode {

Choice all_reduce(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks);
Choice reduce(CollectiveCall& call, const Checked& input, const Checked& output, int root, int max_blocks);

}  // namespace peerheap::ops::internode
