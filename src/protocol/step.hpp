// One launch of a collective, as one block sees it: its number, the check that all ranks made the same call, flags
// between ranks, and failure. Every collective algorithm is built on this.
//
// Who writes what. In step n, block 0 of each rank posts its call to `calls[n % 2][rank]` on every peer, as packets.
// Block b signals block b of a peer by a release store to `flags[b][rank]`, which that block acquires. Flags only grow.
//
// Why slots can be reused, whatever the sizes and algorithms of the steps. No rank finishes step n + 1 before it has
// every peer's call of that step, and a peer posts that only after all its blocks have finished step n. So when a rank
// writes to the half of parity n in step n + 2, nobody still reads what step n put there.
//
// Why a stale packet is never taken for a new one. Call slots are rewritten every other step. Inbox words that a step
// does not use are cleared twice a lap of the packet flag.
//
// Failure. A rank that gives up sets `failed_peer` everywhere before it overwrites its output, which a late peer may be
// reading as input. A rank that finds the word set releases no more flags, so nothing made from such data is accepted.
#pragma once

#include "protocol/kernel.hpp"
#include "protocol/packet.hpp"
#include "protocol/workspace.hpp"

namespace peerheap::protocol {

/// What every collective's kernel is given.
struct Collective {
  Workspace workspace;
  PackedCall call;
  std::byte* output;
  std::size_t nan_bytes;  // how much of the output to fill if the call fails: all of it, or none for integers
};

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

  /// Whether this thread knows of no failure. Threads of a block agree on it after `sync` and `meet`.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool ok() const { return ok_; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int parity() const { return static_cast<int>(number() & 1); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE PacketFlag flag() const { return PacketFlag(number()); }

  PEERHEAP_HOST_DEVICE bool sync() { return ok_ = group_.all(ok_); }

  template <class Missing>
  PEERHEAP_HOST_DEVICE bool wait_for(Missing missing) {
    return ok_ = ok_ && device::detail::wait_for(comm(), collective_.call, sequence(), missing);
  }

  /// Tells every peer what this rank called. With `synchronizing`, that also releases the stream's earlier writes.
  template <Order order = Order::cpu_only>
  PEERHEAP_HOST_DEVICE void post_call() const {
    if (grid_.block != 0 || !ok_) return;
    PEERHEAP_NO_UNROLL
    for (int i = lane_from_top(); i < call_packets(); i += group_.size()) {
      const int word = i % PackedCall::words;
      store<order>(&workspace().header(workspace().other(i / PackedCall::words))->calls[parity()][comm().rank][word],
                   flag().wrap(collective_.call.word[word]));
    }
  }

  /// Waits for every peer's call and compares it. Block 0 must do this in every step, and so must any block before it
  /// touches a peer's own buffers. The outcome reaches the whole block with the next `sync`.
  template <Order order = Order::cpu_only>
  PEERHEAP_HOST_DEVICE void check_calls() {
    PEERHEAP_NO_UNROLL
    for (int i = lane_from_top(); ok_ && i < call_packets(); i += group_.size()) {
      const int peer = workspace().other(i / PackedCall::words);
      const int word = i % PackedCall::words;
      if (receive_call<order>(peer, word) != collective_.call.word[word]) report_mismatch(peer);
    }
  }

  /// The value of `failed_peer`, to pass to `stop_if` once it is needed.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word failed_peer() const {
    return load<Order::cpu_only>(&workspace().header(comm().rank)->failed_peer);
  }

  /// The reason for a peer's failure travels between the hosts, so this waits until it comes as an abort.
  PEERHEAP_HOST_DEVICE void stop_if(Word failed_peer) {
    if (failed_peer != 0) wait_for([&] { return static_cast<int>(failed_peer - 1); });
  }

  /// Releases this block's writes to the same block of every peer. A step has phases 0 and 1.
  /// `read_peers` says that the block has been reading the peers' own buffers.
  PEERHEAP_HOST_DEVICE void arrive(int phase, bool read_peers = false) {
    if (!sync() || group_.lane() >= comm().size - 1) return;
    if (read_peers) stop_if(failed_peer());
    PEERHEAP_NO_UNROLL
    for (int i = group_.lane(); ok_ && i < comm().size - 1; i += group_.size()) {
      store<Order::synchronizing>(&workspace().header(workspace().other(i))->flags[grid_.block][comm().rank],
                                  flag_value(phase));
    }
  }

  /// Acquires the writes of the same block of every peer.
  PEERHEAP_HOST_DEVICE bool meet(int phase) {
    PEERHEAP_NO_UNROLL
    for (int i = group_.lane(); ok_ && i < comm().size - 1; i += group_.size()) {
      const int peer = workspace().other(i);
      ok_ = wait_for_counter(comm(), collective_.call, sequence(), peer,
                             &workspace().header(comm().rank)->flags[grid_.block][peer], flag_value(phase));
    }
    return sync();
  }

  /// Ends the step. `packets_used` is how much of each inbox slot the whole grid used.
  PEERHEAP_HOST_DEVICE void finish(std::size_t packets_used = 0) {
    if (number() % clearing_period < 2 && ok_) clear_inbox(packets_used);
    sync();
    // Copies beyond the grid are read by nobody in this launch, so each block can bring some of them up to date.
    const WordPair next{number() + 1, is_last_piece() ? sequence() : progress_.second};
    PEERHEAP_NO_UNROLL
    for (int b = grid_.block + (group_.lane() * grid_.blocks); b < workspace().progress_copies;
         b += group_.size() * grid_.blocks) {
      store<Order::cpu_only>(&workspace().progress->step_and_sequence[b], next);
    }
    if (!ok_) give_up();
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE const Workspace& workspace() const { return collective_.workspace; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE const Handle& comm() const { return collective_.workspace.comm; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word number() const { return progress_.first; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word sequence() const { return progress_.second + 1; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_last_piece() const { return grid_.piece + 1 == grid_.pieces; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int call_packets() const { return (comm().size - 1) * PackedCall::words; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word flag_value(int phase) const {
    return (2 * number()) + static_cast<Word>(phase) + 1;
  }

  /// Calls are handled by the block's last warp, so that their latency hides behind that of the data and the flags.
  [[nodiscard]] PEERHEAP_HOST_DEVICE int lane_from_top() const { return group_.size() - 1 - group_.lane(); }

  template <Order order>
  PEERHEAP_HOST_DEVICE Word receive_call(int peer, int word) {
    const WordPair* slot = &workspace().header(comm().rank)->calls[parity()][peer][word];
    WordPair packet{};
    wait_for([&] {
      packet = load<order>(slot);
      return flag().is_on(packet) ? nobody : peer;
    });
    return payload(packet);
  }

  PEERHEAP_HOST_DEVICE void report_mismatch(int peer) {
    const WordPair* slots = workspace().header(comm().rank)->calls[parity()][peer];
    PackedCall theirs{};
    const bool whole = wait_for([&] {
      bool all = true;
      PEERHEAP_UNROLL
      for (int word = 0; word < PackedCall::words; ++word) {
        const WordPair packet = load<Order::relaxed>(&slots[word]);
        all = all && flag().is_on(packet);
        theirs.word[word] = payload(packet);
      }
      return all ? nobody : peer;
    });
    if (whole) report(comm(), {device::detail::Reason::mismatch, peer, sequence(), collective_.call, theirs});
    ok_ = false;
  }

  PEERHEAP_HOST_DEVICE void clear_inbox(std::size_t packets_used) const {
    const auto lane = static_cast<unsigned>((grid_.block * group_.size()) + group_.lane());
    const auto lanes = static_cast<unsigned>(grid_.blocks * group_.size());
    PEERHEAP_NO_UNROLL
    for (int sender = 0; sender < comm().size; ++sender) {
      WordPair* slot = workspace().inbox(comm().rank, parity(), sender);
      PEERHEAP_NO_UNROLL
      for (std::size_t i = packets_used + lane; i < workspace().inbox_slot / sizeof(WordPair); i += lanes) {
        store<Order::relaxed>(&slot[i], WordPair{});
      }
    }
    device::detail::flush_gpu_writes();  // the next call is posted with no release of its own on a GPU
  }

  /// One block fills the whole output, once the others can no longer write to it.
  PEERHEAP_HOST_DEVICE void give_up() const {
    bool filler = false;
    if (group_.lane() == 0) {
      PEERHEAP_NO_UNROLL
      for (int i = 0; i < comm().size - 1; ++i) {
        device::detail::store_and_flush(&workspace().header(workspace().other(i))->failed_peer,
                                        static_cast<Word>(comm().rank) + 1);
      }
      filler = is_last_piece() && device::detail::claim(&workspace().progress->filler, number() + 1);
      if (filler) wait_for_other_blocks();
    }
    if (!group_.all(!filler)) fill_with_nan(lanes_of(group_), collective_.output, collective_.nan_bytes);
  }

  PEERHEAP_HOST_DEVICE void wait_for_other_blocks() const {
    constexpr Word patience_ns = 1'000'000'000;
    device::detail::Backoff backoff;
    PEERHEAP_NO_UNROLL
    for (int b = 0; b < grid_.blocks;) {
      if (load<Order::cpu_only>(&workspace().progress->step_and_sequence[b].first) != number()) {
        ++b;
      } else if (backoff.pause() && backoff.waited_ns() > patience_ns) {
        break;
      }
    }
#if defined(__CUDA_ARCH__)
    __nanosleep(20'000);  // a block that succeeded does not pay for a release, so let its last stores land
#endif
  }

  const G& group_;
  Grid grid_;
  const Collective& collective_;
  WordPair progress_;
  bool ok_;
};

}  // namespace peerheap::protocol
