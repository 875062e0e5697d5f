// All-gather, broadcast and all-to-all between machines. ops/common/hierarchical.hpp has the scheme.
#pragma once

#include "ops/common/hierarchical.hpp"

namespace peerheap::ops::internode {

/// Gives all ranks each rank's part of one piece, in two stages. `room` takes the piece if it must be packed.
class PieceGather {
 public:
  PieceGather(Hierarchical& steps, Parts piece, std::byte* room)
      : steps_(steps), piece_(std::move(piece)), packing_(piece_, steps.order(), room) {}

  void between_machines(const std::byte* input) const;
  void within_machine(bool is_last = false) const;

 private:
  Hierarchical& steps_;
  Parts piece_;
  Packing packing_;
};

Choice all_gather(CollectiveCall& call, const Checked& input, const Checked& output, const ShardSizes& shards,
                  int max_blocks);
Choice broadcast(CollectiveCall& call, const Checked& source, const Checked& data, int root, int max_blocks);
Choice all_to_all(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks);

}  // namespace peerheap::ops::internode
