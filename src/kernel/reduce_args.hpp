#pragma once

#include "kernel/accumulator.hpp"
#include "kernel/step.hpp"

namespace peerheap::kernel {

/// The most bytes in one block's share, so that offsets within it fit 32 bits.
inline constexpr std::size_t share_limit = std::size_t{1} << 30;

/// The most shares in a message.
inline constexpr std::size_t share_count_limit = std::size_t{1} << 31;

struct Part {
  std::size_t begin;
  std::uint32_t bytes;
};

/// The message is cut into equal shares, a multiple of 16 bytes each. A piece has one for each block or, in two-shot
/// algorithms, one for each block of each rank.
struct AllReduceArgs {
  Collective collective;
  const std::byte* input;

  std::size_t input_stride;  // between the ranks' copies, where peers reach them directly
  std::size_t output_stride;
  std::uint32_t share;
  std::uint32_t whole_shares;
  std::uint32_t last_share;  // what is left over after those
  Arithmetic arithmetic;
  bool receives;       // false in a `reduce` to another rank
  RankMask receivers;  // the other ranks that want the result

  /// This block's part of the message, where a piece is cut into `slices`.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Part part(Grid grid, int slice = 0, int slices = 1) const {
    const std::uint32_t slice_index = (grid.piece * static_cast<unsigned>(slices)) + static_cast<unsigned>(slice);
    const std::uint32_t index = (slice_index * static_cast<unsigned>(grid.blocks)) + static_cast<unsigned>(grid.block);
    if (index > whole_shares) return {0, 0};
    return {std::size_t{index} * share, index < whole_shares ? share : last_share};
  }

  /// How many packets the whole grid sends to one peer.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::size_t packets_in_piece(Grid grid) const {
    const std::size_t piece = std::size_t{share} * static_cast<unsigned>(grid.blocks);
    return packets_for(share_of((std::size_t{share} * whole_shares) + last_share, piece, grid.piece).bytes);
  }

  /// Where this block's share lies in a slot of the workspace.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t offset_in_slot(Grid grid) const {
    return share * static_cast<unsigned>(grid.block);
  }
};

}  // namespace peerheap::kernel
