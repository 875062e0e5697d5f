#pragma once

#include <cstdint>

namespace peerheap::bootstrap {

/// A set of ranks, one bit each.
using RankSet = std::uint64_t;

constexpr RankSet only(int rank) { return RankSet{1} << rank; }
constexpr RankSet first_ranks(int count) { return count == 0 ? 0 : ~RankSet{0} >> (64 - count); }
constexpr bool contains(RankSet set, int rank) { return (set & only(rank)) != 0; }

}  // namespace peerheap::bootstrap
