// The course of a step that moves a segment between each pair of ranks, however long the segments are.
//
// Direct: after `open_buffers` a block reaches the peers' own buffers. Its flag then releases what it wrote there, and
// says that it reads no more. Two or three hops and one fence.
//
// Staged: in each round, block b of rank r alone writes its share of one half of `staging[parity][r]`, on each peer
// or at home, and releases it with its flag. One hop and one fence a round. The halves alternate. A block writes round
// k + 2 only after it has met the peer in round k + 1, which the peer enters once it has read round k. step.hpp says
// why the slots can be reused between steps. No peer touches the user's arrays.
#pragma once

#include "kernel/flags.hpp"

namespace peerheap::kernel {

/// Keeps blocks off each other's cache lines.
inline constexpr std::size_t share_grain = 128;

/// Each segment is cut into equal shares, one for each block in each round.
struct Rounds {
  std::uint32_t share;
  std::uint32_t count;
  bool direct;

  /// For segments of up to `longest` bytes. A half of a staging slot must have a grain for each block.
  PEERHEAP_HOST_DEVICE static Rounds of(std::size_t longest, std::size_t blocks, std::size_t staging_slot,
                                        bool direct) {
    const std::size_t most_grains = (direct ? std::size_t{1} << 30 : staging_slot / 2 / blocks) / share_grain;
    const std::size_t grains = longest == 0 ? 1 : ((longest - 1) / (share_grain * blocks)) + 1;
    const std::size_t count = grains <= most_grains ? 1 : ((grains - 1) / most_grains) + 1;
    const std::size_t share = (count == 1 ? grains : ((grains - 1) / count) + 1) * share_grain;
    return {static_cast<std::uint32_t>(share), static_cast<std::uint32_t>(count), direct};
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Range part(Grid grid, std::uint32_t round, std::size_t segment_bytes) const {
    return block_share(grid, round, segment_bytes, share);
  }

  template <Group G>
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* slot(const Step<G>& step, std::uint32_t round, int owner,
                                                     int sender) const {
    const Workspace& workspace = step.workspace();
    const std::uint32_t within =
        (round % 2 * (workspace.staging_slot / 2)) + (share * static_cast<unsigned>(step.grid().block));
    return workspace.comm.at<std::byte>(owner, workspace.staging(step.parity(), sender) + within);
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE void open(Step<G>& step) const {
    direct ? (void)step.open_buffers() : step.post_call();
  }

  /// Calls `offer(round)`, and where the data is staged, `take(round)` once the peers' offers have come.
  /// The step's call has been posted, by `open_buffers` if it is direct.
  template <Group G, class Offer, class Take>
  PEERHEAP_HOST_DEVICE void run(Step<G>& step, Flags<G>& flags, Offer offer, Take take) const {
    if (direct && step.ok()) admit_next_kernel();
    PEERHEAP_NO_UNROLL
    for (std::uint32_t round = 0; round < count; ++round) {
      if (step.ok()) offer(round);
      flags.arrive();
      if (round == 0 && !direct) step.check_calls();
      if (!flags.meet()) return;
      admit_next_kernel();
      if (!direct) take(round);
    }
    if (!direct) step.close_staging();
  }
};

}  // namespace peerheap::kernel
