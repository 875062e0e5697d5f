// How the blocks of a kernel that takes no lock learn which of its messages they have all moved.
#pragma once

#include "ops/p2p/device/args.hpp"

namespace peerheap::kernel::p2p {

/// Each message has 16 bits of a word, in which each of its blocks counts itself and perhaps a setback.
struct Tally {
  static constexpr Word setbacks = 0xFF00FF00FF00FF00;

  Word counts;
  Word blocks;  // the counts when all goes well

  /// For one lane of a block that has done what it can for a message. The last of all clears the word.
  template <Order order>
  PEERHEAP_HOST_DEVICE static Tally arrive(const Call& call, Grid grid, int index, bool ok) {
    Tally tally{Word{ok ? 1U : 0x101U} << (16 * index), call.message_blocks};
    if (grid.blocks == 1 && call.count == 1) return tally;
    tally.counts += add<order>(&call.ops->arrivals, tally.counts);
    if (tally.is_last()) store<Order::relaxed>(&call.ops->arrivals, 0);
    return tally;
  }

  /// For a block that has yet to arrive.
  PEERHEAP_HOST_DEVICE static bool has_setback(const Call& call, int index) {
    return (load<Order::relaxed>(&call.ops->arrivals) >> (16 * index) & 0xFF00) != 0;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_done(int index) const {
    return ((counts ^ blocks) >> (16 * index) & 0xFFFF) == 0;
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_last() const { return (counts & ~setbacks) == blocks; }

  /// Whether it falls to this block to hand messages to the progress engine.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool leaves_work() const { return is_last() && counts != blocks; }

  /// A bit for each message.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t done() const {
    std::uint32_t bits = 0;
    PEERHEAP_UNROLL
    for (int index = 0; index < 4; ++index) bits |= is_done(index) ? 1U << index : 0;
    return bits;
  }
};

/// Whether such a kernel may go on waiting for a message from this peer: the engine has no work, nor is any coming.
PEERHEAP_HOST_DEVICE bool engine_is_idle(const Endpoint& at, int peer) {
  const ReceiveState& from = at.state->with(peer).receiving;
  const auto position = Cursor{load<Order::relaxed>(&from.cursors[shared_queue])}.position();
  const Word work = load<Order::relaxed>(&from.unread) | load<Order::relaxed>(&at.state->remaining);
  const WordPair shared = load<Order::relaxed>(&at.from(peer).headers[shared_queue][position % queue_depth]);
  return work == 0 && !MessageHeader(shared).is_at(position) && !has_failed(at.comm);
}

/// Whether a call's wait is this launch, or the next that its rank makes.
PEERHEAP_HOST_DEVICE bool is_awaited(const Call& call) {
  return call.role == Role::wait || load<Order::cpu_only>(&call.outcomes->awaited) != 0;
}

}  // namespace peerheap::kernel::p2p
