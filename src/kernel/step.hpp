// One launch of a collective, as one block sees it: its number, the check that all ranks made the same call, and
// failure. Every collective algorithm is built on this.
//
// Who writes what. In step n, block 0 of each rank posts its call to `calls[n % 2][rank]` on every peer, as packets.
//
// Why slots can be reused, whatever the sizes and algorithms of the steps. No rank finishes step n + 1 before it has
// every peer's call of that step, and a peer posts that only after all its blocks have finished step n. So when a rank
// writes to the half of parity n in step n + 2, nobody still reads what step n put there. Until then it may not even
// write to its own staging area there, from which a peer may be fetching.
//
// Why a stale packet is never taken for a new one. Call slots are rewritten every other step. Inbox words that a step
// does not use are cleared twice a lap of the packet flag.
//
// Failure. A rank that gives up sets `failed_peer` everywhere before it overwrites its output, which a late peer may be
// reading as input. A rank that finds the word set releases no more flags, so nothing made from such data is accepted.
// The copies that a failed rank has queued still run, and may overwrite what a late peer has yet to read from a staging
// area. So the word is also looked at after each last read of one.
#pragma once

#include "kernel/error_path.hpp"
#include "kernel/kernel.hpp"
#include "kernel/packet.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

template <Group G>
class Step {
 public:
  static constexpr Word clearing_period = PacketFlag::lap / 2;

  PEERHEAP_HOST_DEVICE Step(const G& group, Grid grid, const Collective& collective)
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
  [[nodiscard]] PEERHEAP_HOST_DEVICE int parity() const { return static_cast<int>(number() & 1); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE PacketFlag flag() const { return PacketFlag(number()); }

  PEERHEAP_HOST_DEVICE bool sync() { return ok_ = group_.all(ok_); }

  template <class Ready, class Awaited>
  PEERHEAP_HOST_DEVICE bool wait_for(Ready ready, Awaited awaited) {
    return ok_ = ok_ && device::detail::wait_for(comm(), collective_.call, sequence(), ready, awaited);
  }

  /// For what another block of this launch writes. That block is late only if a peer is, and it will say which, so the
  /// deadline here is twice as long.
  template <class Ready>
  PEERHEAP_HOST_DEVICE void wait_for_own_block(Ready ready) {
    Handle patient = comm();
    patient.extra_wait_ns *= 2;
    patient.timeouts *= 2;
    ok_ = ok_ && device::detail::wait_for(patient, collective_.call, sequence(), ready, [&] { return patient.rank; });
  }

  /// Tells every peer what this rank called. With `synchronizing`, that also releases the stream's earlier writes.
  template <Order order = Order::cpu_only>
  PEERHEAP_HOST_DEVICE void post_call() const {
    if (grid_.block != 0 || !ok_) return;
    PEERHEAP_NO_UNROLL
    for (int i = lane_from_top(); i < call_packets(); i += group_.size()) {
      const int word = word_of(i);
      store<order>(&workspace().header(peer_of(i))->calls[parity()][comm().rank][word],
                   flag().wrap(collective_.call.word[word]));
    }
  }

  /// Waits for every peer's call and compares it. Block 0 must do this in every step, and so must any block before it
  /// touches a peer's own buffers. The outcome reaches the whole block with the next `sync`.
  template <Order order = Order::cpu_only>
  PEERHEAP_HOST_DEVICE void check_calls() {
    check_calls<order>([](int /*peer*/) {});
  }

  /// `fetch_ahead(peer)` runs with each poll of a peer, so that the latency of its loads overlaps with the poll's.
  template <Order order = Order::cpu_only, class FetchAhead>
  PEERHEAP_HOST_DEVICE void check_calls(FetchAhead fetch_ahead) {
    PEERHEAP_NO_UNROLL
    for (int i = lane_from_top(); ok_ && i < call_packets(); i += group_.size()) {
      const int peer = peer_of(i);
      const int word = word_of(i);
      if (receive_call<order>(peer, word, fetch_ahead) != collective_.call.word[word] && ok_)
        ok_ = compare_whole_call(collective_, peer, progress_);
    }
  }

  /// For all threads, after `check_calls`. The calls prove that every rank's grid has started, so the next kernel need
  /// not wait for any data. If one warp cannot check them all, that is left to a later `admit_next_kernel`.
  PEERHEAP_HOST_DEVICE void admit_next_kernel_early() const {
#if defined(__CUDA_ARCH__)
    const bool checks_all = lane_from_top() < warp_size && call_packets() <= warp_size;
    if (grid_.block != 0 || (checks_all && __all_sync(~0U, ok_))) admit_next_kernel();
#endif
  }

  /// The value of `failed_peer`, to pass to `stop_if` once it is needed.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word failed_peer() const {
    device::detail::finish_cpu_loads();
    return load<Order::cpu_only>(&workspace().header()->signals.failed_peer);
  }

  /// The reason for a peer's failure travels between the hosts, so this waits until it comes as an abort.
  PEERHEAP_HOST_DEVICE void stop_if(Word failed_peer) {
    if (failed_peer != 0) wait_for([] { return false; }, [&] { return static_cast<int>(failed_peer - 1); });
  }

  /// The opening barrier of a step that touches the peers' own buffers. Posting the call offers this rank's, and the
  /// block acquires and checks all calls. On GPU memory, posting needs no fence: the buffers were written by kernels
  /// that have ended, so they are in their owner's L2 cache, which is where peers reach them.
  PEERHEAP_HOST_DEVICE bool open_buffers(bool releases = false) {
    releases || workspace().in_host_memory ? post_call<Order::synchronizing>() : post_call();
    Word failed = 0;  // read with each poll: as late as the calls, and at no cost in time
    check_calls<Order::synchronizing>([&](int /*peer*/) { failed = failed_peer(); });
    stop_if(failed);
    return sync();
  }

  /// For all threads, once they have read all that they will from the staging area.
  PEERHEAP_HOST_DEVICE void close_staging() {
    if (sync() && group_.lane() == 0) stop_if(failed_peer());
  }

  /// Fails the communicator for what this rank was given.
  PEERHEAP_HOST_DEVICE void refuse(device::detail::Reason reason, Word found, Word room) {
    if (ok_) report(comm(), {reason, comm().rank, sequence(), collective_.call, {{found, room, 0, 0}}});
    ok_ = false;
  }

  PEERHEAP_HOST_DEVICE bool finish() {
    return finish([](int /*sender*/) { return std::size_t{0}; });
  }

  /// Ends the step. `packets_used(sender)` tells how much of that inbox slot the whole grid used.
  /// Returns true in the one block that is to fill the output with NaN, which it has done if that is contiguous.
  template <class PacketsUsed>
  PEERHEAP_HOST_DEVICE bool finish(PacketsUsed packets_used) {
    if (number() % clearing_period < 2 && ok_) {
      const Lanes all{(grid_.block * group_.size()) + group_.lane(), grid_.blocks * group_.size()};
      PEERHEAP_NO_UNROLL
      for (int sender = 0; sender < comm().size; ++sender)
        clear_inbox(workspace(), all, workspace().inbox(parity(), sender), packets_used(sender));
      device::detail::flush_gpu_writes();  // on a GPU the next call is posted with no release of its own
    }
    sync();
    // Copies beyond the grid are read by nobody in this launch, so each block can bring some of them up to date.
    const WordPair next{number() + 1, is_last_piece() ? sequence() : progress_.second};
    PEERHEAP_NO_UNROLL
    for (int b = grid_.block + (group_.lane() * grid_.blocks); b < workspace().progress_copies;
         b += group_.size() * grid_.blocks) {
      store<Order::cpu_only>(&workspace().progress->step_and_sequence[b], next);
    }
    return !ok_ && give_up(group_, grid_, collective_, number());
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word number() const { return progress_.first; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word sequence() const { return progress_.second + 1; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_last_piece() const { return grid_.piece + 1 == grid_.pieces; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int call_packets() const { return (comm().size - 1) * PackedCall::words; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE static int word_of(int packet) { return packet & (PackedCall::words - 1); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int peer_of(int packet) const {
    return workspace().other(static_cast<int>(static_cast<unsigned>(packet) / PackedCall::words));
  }

  /// Calls are handled by the block's last warp, so that their latency hides behind that of the data and the flags.
  [[nodiscard]] PEERHEAP_HOST_DEVICE int lane_from_top() const { return group_.size() - 1 - group_.lane(); }

  template <Order order, class FetchAhead>
  PEERHEAP_HOST_DEVICE Word receive_call(int peer, int word, FetchAhead fetch_ahead) {
    const WordPair* slot = &workspace().header()->calls[parity()][peer][word];
    WordPair packet{};
    wait_for(
        [&] {
          if (word == 0) fetch_ahead(peer);
          packet = load<order>(slot);
          return flag().lack(packet) == 0;
        },
        [&] { return peer; });
    return payload(packet);
  }

  const G& group_;
  Grid grid_;
  const Collective& collective_;
  WordPair progress_;
  bool ok_;
};

}  // namespace peerheap::kernel
