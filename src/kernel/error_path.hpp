// The parts of a collective that run only if a peer is late or something fails. They are out of line, since a short
// kernel feels every jump over them. call_state.hpp and step.hpp say what they are for.
#pragma once

#include "kernel/kernel.hpp"
#include "kernel/layout_code.hpp"
#include "kernel/packet.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

/// Whether all of a call's packets have come.
PEERHEAP_HOST_DEVICE bool read_call(const WordPair* packets, PacketFlag flag, PackedCall& call) {
  std::uint32_t lack = 0;
  PEERHEAP_NO_UNROLL
  for (int word = 0; word < PackedCall::words; ++word) {
    const WordPair packet = load<Order::cpu_only>(&packets[word]);
    lack |= flag.lack(packet);
    call.word[word] = payload(packet);
  }
  return lack == 0;
}

/// Fails the communicator unless the peer's call matches.
PEERHEAP_HOST_DEVICE bool accept_call(const Collective& collective, Word sequence, int peer, const PackedCall& theirs) {
  if (calls_match(collective.call, theirs)) return true;
  report(collective.workspace.comm, {device::detail::Reason::mismatch, peer, sequence, collective.call, theirs});
  return false;
}

/// Waits for what a peer's call brings. Each time that it looks at the deadline it calls `stalls()`, and compares the
/// stalled calls.
template <class Ready, class Stalls>
PEERHEAP_HOST_DEVICE bool wait_for_caller(const Collective& collective, Word sequence, int peer, Ready ready,
                                          Stalls stalls) {
  const Workspace& workspace = collective.workspace;
  return wait_for(workspace.comm, collective.call, sequence, ready, [&] {
    stalls();
    PEERHEAP_NO_UNROLL
    for (int rank = 0; rank < workspace.comm.size; ++rank) {
      if (PackedCall theirs{}; read_call(workspace.header()->stalled_calls[rank], PacketFlag(sequence), theirs))
        accept_call(collective, sequence, rank, theirs);  // or else the wait finds that it has failed
    }
    return peer;
  });
}

/// For a call that is late, or that differs in some word. An error shows all of it. Returns true if they match.
PEERHEAP_OUT_OF_LINE bool await_whole_call(const Collective& collective, int peer, WordPair step_and_sequence) {
  const Word sequence = step_and_sequence.second + 1;
  const WordPair* packets = collective.workspace.header()->calls[step_and_sequence.first & 1][peer];
  PackedCall theirs{};
  const auto whole = [&] { return read_call(packets, PacketFlag(step_and_sequence.first), theirs); };
  return wait_for_caller(collective, sequence, peer, whole, [] {}) && accept_call(collective, sequence, peer, theirs);
}

/// Where `peer` is this rank, it waits for another block. That is late only if a peer is, and it will say which, so the
/// deadline is then twice as long.
template <class Ready>
PEERHEAP_HOST_DEVICE bool wait_for_writer(const Collective& collective, Word sequence, int peer, Ready ready) {
  Handle comm = collective.workspace.comm;
  comm.extra_wait_ns *= peer == comm.rank ? 2 : 1;
  comm.timeouts *= peer == comm.rank ? 2 : 1;
  return wait_for(comm, collective.call, sequence, ready, [&] { return peer; });
}

PEERHEAP_OUT_OF_LINE bool await_packet(const Collective& collective, Word sequence, int peer, const WordPair* slot,
                                       PacketFlag flag) {
  return wait_for_writer(collective, sequence, peer, [&] { return flag.lack(load<Order::relaxed>(slot)) == 0; });
}

/// With no counter, it waits until the communicator fails.
PEERHEAP_OUT_OF_LINE bool await_counter(const Collective& collective, Word sequence, int peer, const Word* counter,
                                        Word target) {
  return wait_for_writer(collective, sequence, peer, [&] {
    return counter != nullptr && device::detail::reached(load<Order::relaxed>(counter), target);
  });
}

PEERHEAP_COLD void clear_inbox(const Workspace& workspace, Lanes lanes, std::uint32_t slot, std::size_t packets_used) {
  PEERHEAP_NO_UNROLL
  for (std::size_t i = packets_used + static_cast<unsigned>(lanes.lane); i < workspace.inbox_slot / sizeof(WordPair);
       i += static_cast<unsigned>(lanes.size)) {
    store<Order::relaxed>(workspace.comm.here<WordPair>(slot) + i, WordPair{});
  }
}

/// It grows with each launch.
PEERHEAP_HOST_DEVICE Word launch_number(WordPair step_and_sequence) {
  return step_and_sequence.first + step_and_sequence.second;
}

PEERHEAP_HOST_DEVICE void wait_for_other_blocks(const Progress& progress, int blocks, Word launch) {
  constexpr Word wait_limit_ns = 1'000'000'000;
  device::detail::Backoff backoff;
  PEERHEAP_NO_UNROLL
  for (int block = 0; block < blocks;) {
    if (launch_number(load<Order::cpu_only>(&progress.step_and_sequence[block])) != launch) {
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
PEERHEAP_COLD bool give_up(G group, Grid grid, const Collective& collective, WordPair step_and_sequence) {
  const Workspace& workspace = collective.workspace;
  const Word launch = launch_number(step_and_sequence);
  bool filler = false;
  if (group.lane() == 0) {
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < workspace.comm.size - 1; ++i)
      workspace.header(workspace.other(i))->signals.set_failed_peer(workspace.comm.rank);
    filler = grid.piece + 1 == grid.pieces && device::detail::claim(&workspace.progress->filler, launch + 1);
    if (filler) wait_for_other_blocks(*workspace.progress, grid.blocks, launch);
  }
  if (group.all(!filler)) return false;
  fill_with_nan(lanes_of(group), collective.output, collective.nan_bytes);
  return true;
}

}  // namespace peerheap::kernel
