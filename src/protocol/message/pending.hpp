// Enters a message among a rank's pending ones, and takes it out again. For the lane that holds the lock.
#pragma once

#include "protocol/message/args.hpp"

namespace peerheap::protocol::p2p {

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

/// Tells the eager kernel whether the queues that the message may take are the engine's.
PEERHEAP_HOST_DEVICE void count_waiting(const Endpoint& at, const Descriptor& message, Word by) {
  if (message.queue == shared_queue) return;
  const bool any = message.peer == any_peer;
  PEERHEAP_NO_UNROLL
  for (int peer = any ? 0 : message.peer; peer < (any ? at.comm.size : message.peer + 1); ++peer)
    accumulate(&at.state->side(peer, message.sends).cursors[message.queue], by);
}

PEERHEAP_HOST_DEVICE void count_pending(const Endpoint& at, const Op& op, Word by) {
  EngineState& state = *at.state;
  const Descriptor& message = op.message;
  if (message.peer == any_peer) {
    state.from_any += static_cast<std::uint32_t>(by);
  } else {
    const std::uint32_t pending = state.side(message.peer, message.sends).pending += static_cast<std::uint32_t>(by);
    Word& peers = state.peers[message.sends];
    peers = pending != 0 ? peers | (Word{1} << message.peer) : peers & ~(Word{1} << message.peer);
  }
  accumulate(&state.remaining, by);
  if (message.may_be_large()) {
    accumulate(&state.remaining_large, by);
    accumulate(&op.first->remaining_large, by);
  }
  if (op.in_background) {
    state.in_background += static_cast<std::uint32_t>(by);
    store<Order::cpu_only>(&at.host->in_background, state.in_background);
  }
}

PEERHEAP_HOST_DEVICE std::uint32_t next_number(const Endpoint& at, const Descriptor& message) {
  if (message.peer == any_peer) return ++at.state->numbered_from_any;
  Side& side = at.state->side(message.peer, message.sends);
  std::uint32_t number = ++side.numbered;
  PEERHEAP_UNROLL
  for (const Word& cursor : side.cursors) number += Cursor{held(cursor)}.position();
  return number;
}

PEERHEAP_HOST_DEVICE Op& enter(const Call& call, std::uint32_t index, const Descriptor& message, bool in_background) {
  const Endpoint& at = call.at;
  Op& op = call.ops[index];
  op.number = next_number(at, message);
  op.message = message;
  op.first = call.ops;
  op.outcome = call.outcomes != nullptr ? call.outcomes + index : nullptr;
  op.peer = message.peer;
  op.pending = true;
  op.announced = op.matched = false;
  op.in_background = in_background;
  op.order = ++at.state->posts;
  at.state->all.push(op);
  if (in_background) store<Order::relaxed>(&op.outcome->pending, 1);
  accumulate(&call.ops->remaining, 1);
  count_pending(at, op, 1);
  count_waiting(at, message, 1);
  return op;
}

/// It must be in no table or line any more, unless the communicator has failed.
PEERHEAP_COLD void complete(const Endpoint& at, Op& op, Word result = 0) {
  const Descriptor& message = op.message;
  if (message.length != nullptr && result != Outcome::cancelled) {
    *message.length =
        result == Outcome::failed ? -1 : static_cast<std::int64_t>(op.header.bytes() / message.element_bytes);
  }
  const bool has_news = message.up_to || message.peer == any_peer || result >= Outcome::cancelled;
  if (has_news && op.outcome != nullptr) store<Order::relaxed>(&op.outcome->result, result);
  // For the host, for the eager kernel, and for a launch that sees the count and takes no lock. The chunks of a ring
  // have had their fence.
  if (has_news || (op.in_background && !message.may_be_large())) device::detail::flush_gpu_writes();
  if (op.in_background) store<Order::cpu_only>(&op.outcome->pending, 0);
  accumulate(&op.first->remaining, minus_one);
  op.pending = false;
  at.state->all.remove(op);
  if (!op.announced) count_waiting(at, message, minus_one);
  count_pending(at, op, minus_one);
}

/// `theirs` is for a mismatch.
PEERHEAP_COLD void give_up(const Endpoint& at, const Op& op, int peer, Reason reason, const PackedCall& theirs = {}) {
  report(at.comm, {reason, peer, op.number, pack_message(op.message), theirs});
}

}  // namespace peerheap::protocol::p2p
