// Enters a message among a rank's pending ones, and takes it out again. For the lane that holds the lock.
//
// A GPU's thread waits for each load that follows a store, so here and in the engine functions first load what they
// need.
#pragma once

#include "ops/p2p/device/args.hpp"

namespace peerheap::kernel::p2p {

/// What that lane asks all of its block to do.
struct Job {
  enum class Kind : std::uint8_t { none, pack, unpack, fill_with_nan, move_chunks, check_segment, leave };

  Kind kind;
  Op* op;
  std::byte* data;
  Word bytes;
  std::byte* slots;
  SlotUse place;
  WordPair* header_at;  // for a slot that is to be cleared first
  WordPair header;
};

PEERHEAP_HOST_DEVICE std::byte* inbox_of(const Endpoint& at, int peer, bool sends, SizeClass size) {
  std::byte*& known = at.state->side(peer, sends).inbox[static_cast<int>(size)];
  const Word& told = at.host->inboxes[peer][sends][static_cast<int>(size)];
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (known == nullptr) known = reinterpret_cast<std::byte*>(load<Order::cpu_only>(&told));
  return known;
}

/// A message's part in the counts.
class PendingCounts {
 public:
  PEERHEAP_HOST_DEVICE PendingCounts(const Endpoint& at, const Descriptor& message)
      : message_(message),
        state_(*at.state),
        host_(*at.host),
        ranks_(at.comm.size),
        side_(state_.side(message.peer == any_peer ? 0 : message.peer, message.sends)),
        totals_(state_.totals),
        pending_(side_.pending) {}

  /// Tells the eager kernel whether the queues that the message may take are the engine's.
  PEERHEAP_HOST_DEVICE void count_waiting(Word by) const {
    if (message_.queue == shared_queue) return;
    accumulate(&side_.cursors[message_.queue], by);
    PEERHEAP_NO_UNROLL
    for (int peer = 1; message_.peer == any_peer && peer < ranks_; ++peer)
      accumulate(&state_.side(peer, false).cursors[message_.queue], by);
  }

  /// Call it once. Returns how many messages have been posted.
  PEERHEAP_HOST_DEVICE Word count_pending(Op& first, bool in_background, Word by) {
    const auto change = static_cast<std::uint32_t>(by);
    if (message_.peer == any_peer) {
      totals_.from_any += change;
    } else {
      side_.pending = pending_ + change;
      const Word peer = (pending_ == 0) != (pending_ + change == 0) ? Word{1} << message_.peer : 0;
      totals_.sending ^= message_.sends ? peer : 0;
      totals_.receiving ^= message_.sends ? 0 : peer;
    }
    totals_.posts += by == 1 ? 1 : 0;
    totals_.in_background += in_background ? change : 0;
    state_.totals = totals_;
    accumulate(&first.remaining, by);
    accumulate(&state_.remaining, by);
    if (message_.may_be_large()) {
      accumulate(&state_.remaining_large, by);
      accumulate(&first.remaining_large, by);
    }
    if (in_background && totals_.in_background == 0) device::detail::flush_gpu_writes();  // behind the last Outcome
    if (in_background) store<Order::cpu_only>(&host_.in_background, totals_.in_background);
    return totals_.posts;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t take_number() const {
    if (message_.peer == any_peer) return ++state_.numbered_from_any;
    std::uint32_t positions = 0;
    PEERHEAP_UNROLL
    for (std::uint32_t queue = 0; queue < tag_queues; ++queue)
      positions += Cursor{held(side_.cursors[queue])}.position();
    return ++side_.numbered + positions;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE List<Op, &Op::among_all>& all() const { return state_.all; }

 private:
  const Descriptor& message_;
  EngineState& state_;
  HostWords& host_;
  int ranks_;
  Side& side_;
  EngineState::Totals totals_;
  std::uint32_t pending_;
};

PEERHEAP_HOST_DEVICE Op& enter(const Call& call, std::uint32_t index, const Descriptor& message, bool in_background) {
  Op* const first = call.ops;
  Outcome* const outcome = call.outcomes != nullptr ? call.outcomes + index : nullptr;
  PendingCounts counts(call.at, message);
  Op& op = first[index];
  const std::uint32_t number = counts.take_number();
  counts.all().push(op);
  op.number = number;
  op.message = message;
  op.first = first;
  op.outcome = outcome;
  op.peer = message.peer;
  op.pending = true;
  op.announced = op.matched = false;
  op.in_background = in_background;
  if (in_background) store<Order::relaxed>(&outcome->pending, 1);
  op.order = counts.count_pending(*first, in_background, 1);
  counts.count_waiting(1);
  return op;
}

/// It must be in no table or line any more, unless the communicator has failed.
PEERHEAP_COLD void complete(const Endpoint& at, Op& op, Word result = 0) {
  const Descriptor message = op.message;
  Op* const first = op.first;
  Outcome* const outcome = op.outcome;
  const bool in_background = op.in_background;
  const bool announced = op.announced;
  PendingCounts counts(at, message);
  counts.all().remove(op);
  op.pending = false;
  if (message.length != nullptr && result != Outcome::cancelled) {
    *message.length =
        result == Outcome::failed ? -1 : static_cast<std::int64_t>(Outcome::bytes_of(result) / message.element_bytes);
  }
  const bool has_news = message.up_to || message.peer == any_peer || result >= Outcome::cancelled;
  if (has_news && outcome != nullptr) store<Order::relaxed>(&outcome->result, result);
  // For the host, for the eager kernel, and for a launch that sees the count and takes no lock. The chunks of a ring
  // have had their fence.
  if (has_news || (in_background && !message.may_be_large())) {
    device::detail::flush_gpu_writes();
  } else if (!message.sends && !message.may_be_large()) {
    device::detail::flush_within_gpu();
  }
  if (in_background) store<Order::cpu_only>(&outcome->pending, 0);
  if (!announced) counts.count_waiting(minus_one);
  counts.count_pending(*first, in_background, minus_one);
}

/// `theirs` is for a mismatch.
PEERHEAP_COLD void give_up(const Endpoint& at, const Op& op, int peer, Reason reason, const PackedCall& theirs = {}) {
  at.state->abandoned = true;  // the message may be in no table, which only `abandon_one` allows for
  report(at.comm, {reason, peer, op.number, pack_message(op.message), theirs});
}

}  // namespace peerheap::kernel::p2p
