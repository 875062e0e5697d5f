// What a dispatch's sender and receiver share.
#pragma once

#include "ops/experts/round.hpp"

namespace peerheap::kernel::experts {

struct Record {
  static constexpr std::uint32_t no_expert = 0xFFF;

  std::uint32_t index_and_expert;
  float weight;

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t expert() const { return index_and_expert & no_expert; }

  /// Among the sender's choices of that expert.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t index() const { return index_and_expert / (no_expert + 1); }
};

struct DispatchState {
  struct Placed {
    std::int32_t row;  // as in Route
    float weight;
  };

  Peers peers;
  std::uint32_t before[expert_limit];  // this rank's choices of each expert in earlier chunks and blocks
  std::uint32_t counts[expert_limit];  // all of them; and once those are sent, all ranks' of each local expert
  std::uint32_t
      starts[expert_limit + rank_limit];  // [source][local expert]: the first row for source 0, and else from there
  Placed placed[gathered_choice_limit];   // [source][token][k], of a chunk
  std::uint16_t chosen[chunk_choice_limit];
  std::uint8_t owner[expert_limit];
  std::uint32_t rows_of_warp[block_threads / warp_size];
};

}  // namespace peerheap::kernel::experts
