// What can be done for the sends to one peer without waiting. For the lane that holds the lock.
//
// A send waits in the backlog of its queue until that has room for a header. In a tag's own queue it also waits for a
// slot, since it holds up only sends that may not overtake it. In the shared queue it is announced instead, and its
// data follows when a slot falls free, or through the reserved slot when the receiver asks for it.
#pragma once

#include "ops/p2p/device/pending.hpp"
#include "ops/p2p/device/ring.hpp"

namespace peerheap::kernel::p2p {

/// Whether the message at that position finds the queue's own slot free. `consumed` may even have passed it: the eager
/// kernel can have sent all of it before one of its threads, which had nothing to send, handed it to the engine.
PEERHEAP_HOST_DEVICE bool is_within(std::uint32_t position, Word consumed, std::uint32_t depth) {
  return static_cast<std::int32_t>(position - static_cast<std::uint32_t>(consumed)) < static_cast<std::int32_t>(depth);
}

class Sender {
 public:
  PEERHEAP_HOST_DEVICE Sender(const Endpoint& at, int peer, Job& job)
      : at_(at), own_(at.state->with(peer).sending), here_(at.from(peer)), peer_(peer), job_(job) {}

  PEERHEAP_HOST_DEVICE void post(Op& op, const Descriptor& message) const {
    Line& backlog = own_.backlog[message.queue];
    if (backlog.front() != nullptr || !send(op, message, false)) backlog.push(op);
  }

  /// Returns whether it has done anything, which may be to set the job.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool advance() const {
    if (Op* const op = own_.streaming) {
      if (const Ring ring(at_, peer_, true); ring.is_complete()) {
        ring.end();
        complete(at_, *op);
        return true;
      }
    } else if (own_.unanswered != 0 && answer_receiver()) {
      return true;
    }
    if (own_.pending == own_.unanswered_large + (own_.streaming != nullptr ? 1 : 0)) return false;
    PEERHEAP_NO_UNROLL
    for (Line& line : own_.unfilled) {
      SlotUse place{};
      if (Op* op = line.front(); op != nullptr && has_room() && take_slot(class_of(op->message.bytes), place))
        return send_late(*op, place);
    }
    PEERHEAP_NO_UNROLL
    for (std::uint32_t queue = 0; queue <= shared_queue; ++queue) {
      if (Op* op = own_.backlog[queue].front(); op != nullptr && send(*op, Descriptor(op->message), true)) return true;
    }
    return false;
  }

  /// Whether the peer has closed without consuming a header.
  PEERHEAP_HOST_DEVICE bool find_unread(MessageHeader& header) const {
    if (load<Order::synchronizing>(&here_.closed) == 0) return false;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t queue = 0; queue <= shared_queue; ++queue) {
      const Word next = consumed(queue);
      header = MessageHeader(load<Order::relaxed>(&at_.to(peer_).headers[queue][next % queue_depth]));
      if (next != position(queue)) return true;
    }
    return false;
  }

 private:
  using Kind = MessageHeader::Kind;

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word consumed(std::uint32_t queue) const {
    return load<Order::cpu_only>(&here_.consumed[queue]);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Cursor cursor_of(std::uint32_t queue) const { return {held(own_.cursors[queue])}; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t position(std::uint32_t queue) const {
    return cursor_of(queue).position();
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has_room() const {
    return is_within(position(shared_queue), consumed(shared_queue), queue_depth);
  }

  PEERHEAP_HOST_DEVICE bool take(SizeClass size, std::uint32_t slot, SlotUse& place) const {
    std::uint32_t& uses = own_.uses[static_cast<int>(size)][slot];
    if (load<Order::cpu_only>(&here_.acks[static_cast<int>(size)][slot]) != uses % DensePackets::lap) return false;
    ++uses;
    place = {slot, uses, uses % Cursor::clear_every == 1};
    return true;
  }

  /// Slots mostly fall free in the order in which they were taken, so this tries a few, and others the next time.
  PEERHEAP_HOST_DEVICE bool take_slot(SizeClass size, SlotUse& place) const {
    std::uint32_t& next = own_.next_slot[static_cast<int>(size)];
    PEERHEAP_NO_UNROLL
    for (int tries = 0; tries < 8; ++tries) {
      next = (next + 1) % (Slots::count(size) - Slots::first_shared);
      if (take(size, Slots::first_shared + next, place)) return true;
    }
    return false;
  }

  PEERHEAP_HOST_DEVICE bool send(Op& op, const Descriptor& message, bool is_in_backlog) const {
    const std::uint32_t queue = message.queue;
    const Word read = consumed(queue);
    Cursor cursor = cursor_of(queue);
    if (!is_within(cursor.position(), read, queue_depth)) return false;
    const SizeClass size = class_of(message.bytes);
    const bool eager = size != SizeClass::large;
    SlotUse place{};
    bool has_slot = eager && queue != shared_queue && is_within(cursor.position(), read, Slots::per_queue);
    if (has_slot) {
      place = SlotUse::of_queue(queue, cursor.position());
      place.cleared = (cursor.word & cursor.clean_bit(size)) == 0;
      cursor.word |= cursor.clean_bit(size);
    } else if (eager) {
      has_slot = take_slot(size, place);
      if (!has_slot && queue != shared_queue) return false;
    }

    if (is_in_backlog) own_.backlog[queue].remove(op);
    if (has_slot) return pack(op, message.header(), place, queue, cursor);
    const MessageHeader header = message.header().as(Kind::announcement, fresh_id());
    store<Order::cpu_only>(place_of(queue, cursor), header.words_at(cursor.position()));
    step_past(queue, {cursor.word - (queue != shared_queue ? 1 : 0)});  // it waits no longer
    op.header = header;
    op.announced = true;
    announced()[header.id()].push(op);
    ++own_.unanswered;
    eager ? own_.unfilled[static_cast<int>(size)].push(op) : (void)++own_.unanswered_large;
    return true;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE OpTable& announced() const { return at_.state->with(peer_).announced[1]; }

  /// Ids come round, and a message may wait for longer than that takes.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t fresh_id() const {
    PEERHEAP_NO_UNROLL
    for (;;) {
      const auto id = static_cast<std::uint32_t>(own_.announcements++ % MessageHeader::ids);
      if (own_.unanswered == 0 || announced()[id].find([id](const Op& it) { return it.header.id() == id; }) == nullptr)
        return id;
    }
  }

  PEERHEAP_HOST_DEVICE bool send_late(Op& op, SlotUse place) const {
    announced()[op.header.id()].remove(op);
    --own_.unanswered;
    own_.unfilled[static_cast<int>(class_of(op.message.bytes))].remove(op);
    return pack(op, op.message.header().as(Kind::late_data, op.header.id()), place, shared_queue,
                cursor_of(shared_queue));
  }

  PEERHEAP_HOST_DEVICE bool pack(Op& op, MessageHeader header, SlotUse place, std::uint32_t queue,
                                 Cursor cursor) const {
    const Word bytes = op.message.bytes;
    job_ = {Job::Kind::pack,
            &op,
            op.message.data,
            bytes,
            inbox_of(at_, peer_, true, class_of(bytes)),
            place,
            place_of(queue, cursor),
            header.in(place).words_at(cursor.position())};
    step_past(queue, cursor);
    return true;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE WordPair* place_of(std::uint32_t queue, Cursor cursor) const {
    return &at_.to(peer_).headers[queue][cursor.position() % queue_depth];
  }

  PEERHEAP_HOST_DEVICE void step_past(std::uint32_t queue, Cursor cursor) const {
    if (queue != shared_queue) --own_.numbered;
    store<Order::cpu_only>(&own_.cursors[queue], cursor.advanced().word);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool answer_receiver() const {
    const Word* word = &here_.clear_to_send;
    const ClearToSend wanted{load<Order::relaxed>(word)};
    if (wanted.word == own_.clear_to_send) return false;
    Op* const op = announced()[wanted.id()].find(
        [&](const Op& it) { return it.header.id() == wanted.id() && it.message.tag == wanted.tag(); });
    if (op != nullptr && op->message.may_be_large()) {
      (void)load<Order::synchronizing>(word);
      Ring(at_, peer_, true).begin(*op, op->message.bytes, inbox_of(at_, peer_, true, SizeClass::large));
      announced()[wanted.id()].remove(*op);
      --own_.unanswered;
      --own_.unanswered_large;
    } else if (op != nullptr) {  // or else it has found a slot meanwhile
      SlotUse place{};
      if (!has_room() || !take(class_of(op->message.bytes), Slots::reserved, place)) return false;
      send_late(*op, place);
    }
    own_.clear_to_send = wanted.word;
    return true;
  }

  const Endpoint& at_;
  SendState& own_;
  const ControlBlock& here_;
  int peer_;
  Job& job_;
};

}  // namespace peerheap::kernel::p2p
