// Decides when a kernel that waits for messages gives up, and whom it names. For the lane that holds the lock.
#pragma once

#include "ops/p2p/device/pending.hpp"
#include "ops/p2p/device/ring.hpp"

namespace peerheap::kernel::p2p {

class Deadline {
 public:
  /// Call now and then, after a round of the engine that found nothing to do. A call that has no messages of its own
  /// waits for all.
  PEERHEAP_HOST_DEVICE void check(const Call& call) {
    const Endpoint& at = call.at;
    const Op* op = most_to_blame(call);
    if (op == nullptr) return;
    const int peer = awaited_in(at, *op);
    const Ring ring(at, peer, op->message.sends);
    const Word remaining = load<Order::relaxed>(call.ops != nullptr ? &call.ops->remaining : &at.state->remaining);
    const Word progress = remaining + (op->message.sends || op->matched ? ring.progress() << 1 : 0);
    if (progress != progress_) spin_wait_.restart();
    progress_ = progress;

    const auto wait = MessageWait::of(op->message.sends, op->message.tag, op->peer == any_peer, op->number);
    const Reason reason = spin_wait_.check(at.comm, peer, wait.word);
    if (reason == Reason::none) return;
    if (reason != Reason::aborted && is_still_copying(at, *op)) return;
    if (reason != Reason::aborted && op->message.by_engine && call.by_engine < 0)
      return;  // its launches have the deadline
    give_up(at, *op, peer, reason);
  }

 private:
  /// Whether what has been written is still being read: this message, or one that a receive is queued behind, whose
  /// sender may have buffered both and left. A ring that is complete is no excuse twice, since it stays so if another
  /// rank's failure may have overwritten it.
  PEERHEAP_HOST_DEVICE bool is_still_copying(const Endpoint& at, const Op& op) {
    Word complete = 0;
    PEERHEAP_NO_UNROLL
    for (int peer = 0; peer < at.comm.size; ++peer) {
      if (peer != op.peer && op.peer != any_peer) continue;
      const Ring ring(at, peer, op.message.sends);
      if (op.message.sends ? ring.op() != &op : ring.op() == nullptr) continue;
      if (ring.is_busy()) return true;
      if (ring.is_complete()) complete += ring.progress();
    }
    if (complete == 0 || complete == excused_) return false;
    excused_ = complete;
    return true;
  }

  /// For a receive from any rank, one that has not left, if there is another than this.
  [[nodiscard]] PEERHEAP_HOST_DEVICE int awaited_in(const Endpoint& at, const Op& op) const {
    if (op.peer != any_peer) return op.peer;
    int peer = at.comm.rank;
    PEERHEAP_NO_UNROLL
    for (int other = 0; other < at.comm.size; ++other) {
      if (other != at.comm.rank && (peer == at.comm.rank || spin_wait_.has_left(peer))) peer = other;
    }
    return peer;
  }

  /// Of the first few: one whose peer has left; else a receive, since a send that is stuck is more often its
  /// consequence.
  PEERHEAP_HOST_DEVICE const Op* most_to_blame(const Call& call) {
    while (first_ < call.total && !call.ops[first_].pending) ++first_;
    const Op* blamed = nullptr;
    const Op* next = call.at.state->all.front();
    PEERHEAP_NO_UNROLL
    for (std::uint32_t i = 0; i < 2 * rank_limit; ++i) {
      if (call.ops != nullptr) next = first_ + i < call.total ? call.ops + first_ + i : nullptr;
      if (next == nullptr) break;
      const Op& op = *next;
      next = op.among_all.next;
      const bool is_to_be_cancelled = call.role == Role::close && !op.message.sends && !op.matched;
      if (!op.pending || is_to_be_cancelled) {
        if (call.ops == nullptr) --i;
        continue;
      }
      if (spin_wait_.has_left(awaited_in(call.at, op))) return &op;
      if (blamed == nullptr || (blamed->message.sends && !op.message.sends)) blamed = &op;
    }
    return blamed;
  }

  device::detail::SpinWait spin_wait_;
  Word progress_ = 0;
  Word excused_ = 0;
  std::uint32_t first_ = 0;
};

}  // namespace peerheap::kernel::p2p
