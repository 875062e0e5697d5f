// The gather that tells of its progress, as the bindings call it.
#pragma once

#include "ops/common/collective_call.hpp"
#include "peerheap/progress.hpp"

namespace peerheap::ops {

Request all_gather_with_progress(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                                 std::span<std::uint32_t> progress, std::size_t chunk);

}  // namespace peerheap::ops
