// What the collectives that move a shard for each rank have in common.
#pragma once

#include "kernel/shards.hpp"
#include "ops/common/collective_call.hpp"
#include "ops/common/exchange_plan.hpp"

namespace peerheap::ops {

/// `reached` is the array that peers reach directly, if it is symmetric.
ExchangeProblem exchange_problem(const CollectiveCall& call, std::size_t longest, const Checked& reached,
                                 Algorithm algorithm, std::size_t block_cap);

/// The ranks' shards of an array, in bytes.
struct ShardSizes {
  std::vector<std::size_t> starts;  // and where the last one ends
  std::size_t longest = 0;
  bool equal = true;

  [[nodiscard]] std::size_t start(int rank) const { return starts[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] std::size_t bytes(int rank) const { return start(rank + 1) - start(rank); }

  /// For ranks of one machine.
  [[nodiscard]] kernel::Shards for_kernel() const {
    kernel::Shards shards{};
    std::ranges::copy(starts, shards.start);
    return shards;
  }

  /// Refuses a `whole` that does not divide evenly, unless there are `counts`.
  static ShardSizes of(CollectiveCall& call, const char* name, const ConstArrayRef& whole,
                       std::span<const std::size_t> counts);
};

}  // namespace peerheap::ops
