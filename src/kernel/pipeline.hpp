// The course of a step that moves long segments by remote writes alone, in chunks that pass through several stages.
//
// In turn t, stage s works on chunk t - s. Stage 0 writes to peers' staging areas. Each later stage reads what the
// stage before it has written to this rank, and may write on. So the link carries one chunk while the last is summed or
// copied out, and the cells in use stay few enough for the L2 cache. No peer touches the user's arrays.
//
// Who writes what. Block b of a sender alone writes the cells of `cell(..., owner, sender)`. A turn ends with the
// block's flag, which releases its writes and says that it has done with the cells that it read. Stage 0 writes only to
// the sender's own slot, since it runs before the calls are checked.
//
// Why a cell can be reused. What is written in turn t is read in turn t + 1. A later stage runs once the peers have
// ended turn t - 1, so it needs two cells. Stage 0 runs before that wait, which keeps the link busy while the flags
// travel, and needs three. step.hpp says why the staging area can be reused between steps.
#pragma once

#include "kernel/flags.hpp"

namespace peerheap::kernel {

/// Each segment is cut into equal shares, one for each block in each chunk.
struct Pipeline {
  /// A staging slot holds two stages' cells for each block: three of an even stage and two of an odd one.
  static constexpr std::uint32_t cells = 5;

  std::uint32_t share;
  std::uint32_t chunks;

  [[nodiscard]] PEERHEAP_HOST_DEVICE Range part(Grid grid, std::uint32_t chunk, std::size_t segment_bytes) const {
    return block_share(grid, chunk, segment_bytes, share);
  }

  /// Where a stage of `sender` puts a chunk for `owner`. From stage 2 on, an owner must have only one sender.
  template <Group G>
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* cell(const Step<G>& step, std::uint32_t chunk, int owner, int sender,
                                                     int stage = 0) const {
    const Workspace& workspace = step.workspace();
    const int beyond = sender + (stage / 2);
    const int slot = beyond < workspace.comm.size ? beyond : beyond - workspace.comm.size;
    const std::uint32_t index = stage % 2 == 0 ? chunk % 3 : 3 + (chunk % 2);
    const std::uint32_t within = ((static_cast<unsigned>(step.grid().block) * cells) + index) * share;
    return workspace.comm.at<std::byte>(owner, workspace.staging(step.parity(), slot) + within);
  }

  /// Whether a stage has a chunk in this turn.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_busy(std::uint32_t turn, int stage) const {
    return turn - static_cast<unsigned>(stage) < chunks;
  }

  /// Calls `first(chunk)` for stage 0, and `later(turn)` for all others. There are two stages or more, and the step's
  /// call has been posted.
  template <Group G, class Peers, class First, class Later>
  PEERHEAP_HOST_DEVICE void run(Step<G>& step, Flags<G, Peers>& flags, int stages, First first, Later later) const {
    const std::uint32_t last_turn = chunks + static_cast<unsigned>(stages) - 2;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t turn = 0;; ++turn) {
      if (turn < chunks && step.ok()) first(turn);
      if (turn != 0) {
        if (turn == 1) step.check_calls();
        if (!flags.meet()) return;
        admit_next_kernel();
        later(turn);
      }
      if (turn == last_turn) break;
      flags.arrive();
    }
    step.close_staging();
  }
};

}  // namespace peerheap::kernel
