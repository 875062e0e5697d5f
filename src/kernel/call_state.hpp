// What one block of a collective's kernel keeps: which call it is in, and whether that has failed. Its waits go through
// this. A Step is one that meets all peers, and a halo's NeighbourStep one that meets a few.
//
// Failure. A rank that gives up sets `failed_peer` everywhere before it overwrites its output, which a late peer may be
// reading as input. A rank that finds the word set releases no more flags, so nothing made from such data is accepted.
// The copies that a failed rank has queued still run, and may overwrite what a late peer has yet to read from a staging
// area. So the word is also looked at after each last read of one.
//
// Calls that never meet. A NeighbourStep posts no call unless it has to wait long. Then rank r writes it to
// `stalled_calls[r]` on every peer, under the flag of its sequence number, and clears that when the wait ends. A rank
// that has waited long for its peers compares those that have its own sequence number.
#pragma once

#include "kernel/error_path.hpp"

namespace peerheap::kernel {

/// Calls are handled by the block's last warp, so that their latency hides behind that of the data and the flags.
template <Group G>
PEERHEAP_HOST_DEVICE int lane_from_top(const G& group) {
  return group.size() - 1 - group.lane();
}

template <Group G>
class CallState {
 public:
  PEERHEAP_HOST_DEVICE CallState(const G& group, Grid grid, const Collective& collective)
      : group_(group),
        grid_(grid),
        collective_(collective),
        progress_(load<Order::relaxed>(&collective.workspace.progress->step_and_sequence[grid.block])),
        ok_(!has_failed(collective.workspace.comm)) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE const G& group() const { return group_; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Grid grid() const { return grid_; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE const Workspace& workspace() const { return collective_.workspace; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE const Handle& comm() const { return collective_.workspace.comm; }

  /// Whether this thread knows of no failure. Threads of a block agree on it after `sync`.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool ok() const { return ok_; }

  PEERHEAP_HOST_DEVICE bool sync() { return ok_ = group_.all(ok_); }

  /// Polls for about 20 us, which is enough for peers that are in step. A long wait can then be out of line.
  template <class Ready>
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool poll_briefly(Ready ready) const {
    PEERHEAP_NO_UNROLL
    for (int polls = 64; !ready();) {
      if (--polls == 0) return false;
#if defined(__CUDA_ARCH__)
      if (comm().poll_pause_ns != 0) __nanosleep(comm().poll_pause_ns);
#else
      device::detail::Backoff().pause();
#endif
    }
    return true;
  }

  /// Calls `long_wait(collective, sequence)`, which is out of line, and returns false if the communicator has failed.
  template <class LongWait>
  PEERHEAP_HOST_DEVICE bool keep_waiting(LongWait long_wait) {
    return ok_ = long_wait(collective_, sequence());
  }

  /// Polls until `ready`, which it may call again once `long_wait` has seen the same.
  template <class Ready, class LongWait>
  PEERHEAP_HOST_DEVICE bool wait_for(Ready ready, LongWait long_wait) {
    PEERHEAP_NO_UNROLL
    while (ok_ && !poll_briefly(ready)) keep_waiting(long_wait);
    return ok_;
  }

  /// The whole wait in line, for a thread that holds too many registers to call anything.
  template <class Ready, class Awaited>
  PEERHEAP_HOST_DEVICE bool wait_in_line(Ready ready, Awaited awaited) {
    return ok_ = ok_ && device::detail::wait_for(comm(), collective_.call, sequence(), ready, awaited);
  }

  /// Waits until `peer` has brought a counter to `target`.
  template <Order order>
  PEERHEAP_HOST_DEVICE bool wait_for_counter(int peer, const Word* counter, Word target) {
    return wait_for(
        [&] { return device::detail::reached(load<order>(counter), target); },
        [&](const Collective& call, Word number) { return await_counter(call, number, peer, counter, target); });
  }

  /// Waits for one packet, and gives its two words.
  PEERHEAP_HOST_DEVICE WordPair wait_for_packet(int peer, const WordPair* slot, PacketFlag flag) {
    WordPair packet{};
    wait_for([&] { return flag.lack(packet = load<Order::relaxed>(slot)) == 0; },
             [&](const Collective& call, Word number) { return await_packet(call, number, peer, slot, flag); });
    return packet;
  }

  /// Fails the communicator for what this rank was given.
  PEERHEAP_HOST_DEVICE void refuse(device::detail::Reason reason, Word found, Word room) {
    if (ok_) report(comm(), {reason, comm().rank, sequence(), collective_.call, {{found, room, 0, 0}}});
    ok_ = false;
  }

 protected:
  [[nodiscard]] PEERHEAP_HOST_DEVICE const Collective& collective() const { return collective_; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE WordPair progress() const { return progress_; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word sequence() const { return progress_.second + 1; }
  PEERHEAP_HOST_DEVICE void fail() { ok_ = false; }

  /// For all threads, once so many lanes from the top of block 0 have each waited for a peer's block 0. If those are
  /// more than a warp, that block is left to a later `admit_next_kernel`.
  PEERHEAP_HOST_DEVICE void admit_once_checked([[maybe_unused]] int lanes) const {
#if defined(__CUDA_ARCH__)
    const bool checks_all = lane_from_top(group_) < warp_size && lanes <= warp_size;
    if (grid_.block != 0 || (checks_all && __all_sync(~0U, ok_))) admit_next_kernel();
#endif
  }

  /// Ends the launch, which was so many steps. Returns true in the one block that is to fill the output with NaN, which
  /// it has done if that is contiguous.
  PEERHEAP_HOST_DEVICE bool end(Word steps) {
    const WordPair next{progress_.first + steps, grid_.piece + 1 == grid_.pieces ? sequence() : progress_.second};
    sync();
    // Copies beyond the grid are read by nobody in this launch, so each block can bring some of them up to date.
    PEERHEAP_NO_UNROLL
    for (int b = grid_.block + (group_.lane() * grid_.blocks); b < workspace().progress_copies;
         b += group_.size() * grid_.blocks) {
      store<Order::cpu_only>(&workspace().progress->step_and_sequence[b], next);
    }
    return !ok_ && give_up(group_, grid_, collective_, progress_);
  }

 private:
  const G& group_;
  Grid grid_;
  const Collective& collective_;
  WordPair progress_;
  bool ok_;
};

}  // namespace peerheap::kernel
