// Reduce-scatter between machines. ops/common/hierarchical.hpp has the scheme.
#pragma once

#include "ops/common/hierarchical.hpp"

namespace peerheap::ops::internode {

/// Reduces each rank's part of one piece to that rank, in two stages. `room` has two `area`s and a part of each
/// machine.
class PieceReduction {
 public:
  PieceReduction(Hierarchical& steps, Parts piece, std::byte* room, std::size_t area);

  void within_machine() const;
  void between_machines(std::byte* output) const;

 private:
  Hierarchical& steps_;
  Parts piece_;
  Packing packing_;
  std::byte* partials_;
  std::byte* received_;
};

/// Reduces each rank's part to that rank's `output`.
void reduce_parts(Hierarchical& steps, const Parts& parts, std::byte* output);

Choice reduce_scatter(CollectiveCall& call, const Checked& input, const Checked& output, const ShardSizes& shards,
                      int max_blocks);

}  // namespace peerheap::ops::internode
