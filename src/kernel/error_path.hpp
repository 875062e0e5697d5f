// The parts of a step that hardly ever run. step.hpp says what they are for.
#pragma once

#include "kernel/kernel.hpp"
#include "kernel/layout_code.hpp"
#include "kernel/packet.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

/// Waits for the rest of a call that differs, so that an error can show all of it. Returns true if they still match.
PEERHEAP_COLD bool compare_whole_call(const Collective& collective, int peer, WordPair step_and_sequence) {
  const Handle& comm = collective.workspace.comm;
  const PacketFlag flag(step_and_sequence.first);
  const Word sequence = step_and_sequence.second + 1;
  const WordPair* slots = collective.workspace.header()->calls[step_and_sequence.first & 1][peer];
  PackedCall theirs{};
  const auto whole = [&] {
    std::uint32_t lack = 0;
    PEERHEAP_UNROLL
    for (int word = 0; word < PackedCall::words; ++word) {
      const WordPair packet = load<Order::relaxed>(&slots[word]);
      lack |= flag.lack(packet);
      theirs.word[word] = payload(packet);
    }
    return lack == 0;
  };
  if (!wait_for(comm, collective.call, sequence, whole, [&] { return peer; })) return false;
  if (calls_match(collective.call, theirs)) return true;
  report(comm, {device::detail::Reason::mismatch, peer, sequence, collective.call, theirs});
  return false;
}

PEERHEAP_COLD void clear_inbox(const Workspace& workspace, Lanes lanes, std::uint32_t slot, std::size_t packets_used) {
  PEERHEAP_NO_UNROLL
  for (std::size_t i = packets_used + static_cast<unsigned>(lanes.lane); i < workspace.inbox_slot / sizeof(WordPair);
       i += static_cast<unsigned>(lanes.size)) {
    store<Order::relaxed>(workspace.comm.here<WordPair>(slot) + i, WordPair{});
  }
}

PEERHEAP_HOST_DEVICE void wait_for_other_blocks(const Progress& progress, int blocks, Word step) {
  constexpr Word wait_limit_ns = 1'000'000'000;
  device::detail::Backoff backoff;
  PEERHEAP_NO_UNROLL
  for (int block = 0; block < blocks;) {
    if (load<Order::cpu_only>(&progress.step_and_sequence[block].first) != step) {
      ++block;
    } else if (backoff.pause() && backoff.waited_ns() > wait_limit_ns) {
      break;
    }
  }
#if defined(__CUDA_ARCH__)
  __nanosleep(20'000);  // a block that succeeded does not pay for a release, so let its last stores land
#endif
}

/// Warns the peers. Then one of the blocks that failed fills the whole output, once the others have done with it.
template <Group G>
PEERHEAP_COLD bool give_up(G group, Grid grid, const Collective& collective, Word step) {
  const Workspace& workspace = collective.workspace;
  bool filler = false;
  if (group.lane() == 0) {
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < workspace.comm.size - 1; ++i) {
      device::detail::store_and_flush(&workspace.header(workspace.other(i))->signals.failed_peer,
                                      static_cast<Word>(workspace.comm.rank) + 1);
    }
    filler = grid.piece + 1 == grid.pieces && device::detail::claim(&workspace.progress->filler, step + 1);
    if (filler) wait_for_other_blocks(*workspace.progress, grid.blocks, step);
  }
  if (group.all(!filler)) return false;
  fill_with_nan(lanes_of(group), collective.output, collective.nan_bytes);
  return true;
}

}  // namespace peerheap::kernel
