#pragma once

#include <cstdint>

#include "peerheap/all_reduce.hpp"

namespace peerheap::ops {

/// `all_reduce` for arrays that have axes. Ranks must agree on `layout` too: see Call::layout.
void all_reduce(Communicator& comm, const ConstArrayRef& input, const ArrayRef& output, StreamRef stream,
                const AllReduceOptions& options, std::uint32_t layout);

}  // namespace peerheap::ops
