#pragma once

#include "peerheap/all_reduce.hpp"
#include "protocol/step.hpp"

namespace peerheap::protocol {

/// The most bytes in one block's share, so that offsets within it fit 32 bits.
inline constexpr std::size_t share_limit = std::size_t{1} << 30;

/// The message is cut into equal shares, a multiple of 16 bytes each. A piece has one for each block or, in two-shot
/// algorithms, one for each block of each rank.
struct AllReduceArgs {
  Collective collective;
  const std::byte* input;
  std::size_t bytes;
  std::size_t input_stride;  // between the ranks' copies, where peers reach them directly
  std::size_t output_stride;
  std::uint32_t share;
  ReduceOp op;

  /// This block's part of the message, where a piece is cut into `slices`.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Range part(Grid grid, int slice = 0, int slices = 1) const {
    const std::size_t slice_index =
        (std::size_t{grid.piece} * static_cast<unsigned>(slices)) + static_cast<unsigned>(slice);
    return share_of(bytes, share,
                    (slice_index * static_cast<unsigned>(grid.blocks)) + static_cast<unsigned>(grid.block));
  }

  /// Where this block's share lies in a slot of the workspace.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::size_t offset_in_slot(Grid grid) const {
    return std::size_t{share} * static_cast<unsigned>(grid.block);
  }
};

}  // namespace peerheap::protocol
