// Matches one peer's messages with receives, and does for those what needs no waiting. For the lane that holds the
// lock.
//
// A header in a tag's own queue stays there until a receive wants it. One in the shared queue is consumed at once, and
// kept among the unexpected ones if it has no receive yet, so that it hides none behind it.
#pragma once

#include "ops/p2p/device/pending.hpp"
#include "ops/p2p/device/ring.hpp"

namespace peerheap::kernel::p2p {

class Receiver {
 public:
  PEERHEAP_HOST_DEVICE Receiver(const Endpoint& at, int peer, Job& job)
      : at_(at), own_(at.state->with(peer).receiving), here_(at.from(peer)), peer_(peer), job_(job) {}

  PEERHEAP_HOST_DEVICE static void post(const Endpoint& at, Op& op, const Descriptor& message, Job& job) {
    const bool any = message.peer == any_peer;
    const int peers = any ? at.comm.size : 1;
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < peers; ++i) {
      // Each begins with another rank, so that none is starved.
      const int peer =
          any ? static_cast<int>((op.number + static_cast<unsigned>(i)) % static_cast<unsigned>(peers)) : message.peer;
      if (Receiver(at, peer, job).take_unexpected(op)) return;
    }
    table_of(at, message)[message.tag].push(op);
  }

  /// For one that is not matched.
  PEERHEAP_HOST_DEVICE static void cancel(const Endpoint& at, Op& op) {
    table_of(at, op.message)[op.message.tag].remove(op);
    complete(at, op, Outcome::cancelled);
  }

  /// Returns whether it has done anything, which may be to set the job.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool advance(bool may_unpack) const {
    if (const Op* op = own_.arriving.front(); op != nullptr && may_unpack) {
      const Word bytes = op->header.bytes();
      std::byte* const slots = inbox_of(at_, peer_, false, class_of(bytes));
      job_ = {Job::Kind::unpack, own_.arriving.front(), op->message.data, bytes, slots, op->header.place(), {}, {}};
      return true;
    }
    if (own_.streaming != nullptr) {
      if (const Ring ring(at_, peer_, false); ring.is_complete() && !was_overwritten()) {
        ring.end();
        if (own_.cleared->header.is_buffered()) release(own_.cleared->queue);
        deliver(*own_.cleared);
        own_.cleared = nullptr;
        return true;
      }
      if (own_.pending == 1 && at_.state->totals.from_any == 0) return false;
    } else if (Op* const op = own_.awaiting.front(); op != nullptr && own_.cleared == nullptr) {
      own_.awaiting.remove(*op);
      clear_to_send(*op, op->header);
      return true;
    }
    return read_headers();
  }

  /// After the block has tried to unpack it.
  PEERHEAP_HOST_DEVICE void finish(Op& op, bool whole) const {
    own_.arriving.remove(op);
    if (!whole) return own_.arriving.push(op);
    if (const SlotUse place = op.header.place(); place.slot >= Slots::reserved) {
      const auto size = static_cast<int>(class_of(op.header.bytes()));
      store<Order::cpu_only>(&at_.to(peer_).acks[size][place.slot], place.use);
    }
    if (op.queue != shared_queue) release(op.queue);
    deliver(op);
  }

  /// Whether a message has come that no receive has matched.
  PEERHEAP_HOST_DEVICE bool find_unread(MessageHeader& header) const {
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < 1 << decltype(own_.unexpected)::bits && held(own_.unread) != 0; ++i) {
      if (const Unexpected* entry = own_.unexpected.buckets[i].front()) {
        header = entry->header;
        return true;
      }
    }
    PEERHEAP_NO_UNROLL
    for (std::uint32_t queue = 0; queue <= shared_queue; ++queue) {
      header = MessageHeader(load<Order::cpu_only>(place_of(queue, position(queue))));
      if (header.is_at(position(queue))) return true;
    }
    return false;
  }

 private:
  using Kind = MessageHeader::Kind;

  PEERHEAP_HOST_DEVICE static OpTable& table_of(const Endpoint& at, const Descriptor& message) {
    return message.peer == any_peer ? at.state->posted_from_any : at.state->with(message.peer).receiving.posted;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE OpTable& announced() const { return at_.state->with(peer_).announced[0]; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t position(std::uint32_t queue) const {
    return Cursor{held(own_.cursors[queue])}.position();
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE const WordPair* place_of(std::uint32_t queue, std::uint32_t at) const {
    return &here_.headers[queue][at % queue_depth];
  }

  PEERHEAP_HOST_DEVICE void consume(std::uint32_t queue, std::uint32_t at) const {
    store<Order::cpu_only>(&at_.to(peer_).consumed[queue], at + 1U);
    if (queue != shared_queue) --own_.numbered;
    accumulate(&own_.cursors[queue], Cursor::step);
  }

  /// Consumes a header that has held its queue until its data was read.
  PEERHEAP_HOST_DEVICE void release(std::uint32_t queue) const {
    own_.held_queues &= ~(1U << queue);
    consume(queue, position(queue));
  }

  /// A copy engine runs on after a failure, so a sender that gives up says so first. The reason comes through the
  /// hosts.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool was_overwritten() const {
    device::detail::finish_cpu_loads();
    return at_.comm.here<Header>()->signals.failed_peer() != 0;
  }

  PEERHEAP_HOST_DEVICE void deliver(Op& op) const { complete(at_, op, Outcome::received(peer_, op.header.bytes())); }

  /// Whoever read the ring for the last message has had a fence since.
  PEERHEAP_HOST_DEVICE void clear_to_send(Op& op, MessageHeader header) const {
    own_.cleared = &op;
    if (header.is_buffered()) {
      std::byte* const buffers = inbox_of(at_, peer_, false, SizeClass::buffered);
      return Ring(at_, peer_, false)
          .begin(op, header.bytes(), buffers + (std::size_t{header.id()} * at_.buffer_bytes), /*buffered=*/true);
    }
    const std::uint32_t count = own_.clearances + 1;
    store<Order::cpu_only>(&at_.to(peer_).clear_to_send, ClearToSend::of(count, header).word);
    if (header.bytes() > eager_limit)
      Ring(at_, peer_, false).begin(op, header.bytes(), inbox_of(at_, peer_, false, SizeClass::large));
    own_.clearances = count;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool read_headers() const {
    // All loads of each kind at once.
    Cursor cursors[tag_queues + 1];
    PEERHEAP_UNROLL
    for (std::uint32_t queue = 0; queue <= shared_queue; ++queue) cursors[queue] = {held(own_.cursors[queue])};
    const std::uint32_t held_queues = own_.held_queues;
    WordPair words[tag_queues + 1];
    PEERHEAP_UNROLL
    for (std::uint32_t queue = 0; queue <= shared_queue; ++queue) {
      const bool wanted = queue == shared_queue || cursors[queue].waiting() != 0;
      words[queue] = wanted ? load<Order::relaxed>(place_of(queue, cursors[queue].position())) : WordPair{};
    }
    std::uint32_t present = 0;
    PEERHEAP_UNROLL
    for (std::uint32_t queue = 0; queue <= shared_queue; ++queue)
      present |= MessageHeader(words[queue]).is_at(cursors[queue].position()) ? 1U << queue : 0;
    PEERHEAP_NO_UNROLL
    for (present &= ~held_queues; present != 0; present &= present - 1) {
      if (read_header(static_cast<std::uint32_t>(lowest(present)))) return true;
    }
    return false;
  }

  /// The eager kernel may be at work in a tag's own queue, but not while a receive with that tag is posted here.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool read_header(std::uint32_t queue) const {
    const std::uint32_t at = position(queue);
    const MessageHeader header(load<Order::cpu_only>(place_of(queue, at)));
    if (!header.is_at(at)) return false;
    if (header.has_data() ? header.place().cleared : header.is_buffered())
      (void)load<Order::synchronizing>(place_of(queue, at));
    if (header.kind() == Kind::late_data) {
      take_late_data(header);
    } else if (Op* op = find_receive(header.tag())) {
      table_of(at_, op->message)[header.tag()].remove(*op);
      match(*op, header, queue);
      if (queue != shared_queue && header.kind() != Kind::announcement) {
        own_.held_queues |= 1U << queue;
        return true;
      }
    } else if (queue != shared_queue || !keep_unexpected(header)) {
      return false;
    }
    consume(queue, at);
    return true;
  }

  /// The earlier of those for this peer and for any.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Op* find_receive(std::uint32_t tag) const {
    const auto has_tag = [tag](const Op& op) { return op.message.tag == tag; };
    Op* const named = own_.posted[tag].find(has_tag);
    Op* const any = at_.state->totals.from_any != 0 ? at_.state->posted_from_any[tag].find(has_tag) : nullptr;
    return named == nullptr || (any != nullptr && any->order < named->order) ? any : named;
  }

  PEERHEAP_HOST_DEVICE void match(Op& op, MessageHeader header, std::uint32_t queue) const {
    const bool fits = agrees(Descriptor(op.message), header);
    const bool is_next = own_.cleared == nullptr && own_.awaiting.front() == nullptr;
    if (fits && !header.has_data()) is_next ? clear_to_send(op, header) : own_.awaiting.push(op);
    op.matched = true;
    op.peer = static_cast<std::uint8_t>(peer_);
    op.queue = static_cast<std::uint8_t>(queue);
    op.header = header;
    if (!fits) return give_up(at_, op, peer_, Reason::mismatch, pack_message(true, header));
    if (header.has_data()) return own_.arriving.push(op);
    if (header.bytes() <= eager_limit) announced()[header.id()].push(op);
  }

  PEERHEAP_HOST_DEVICE void take_late_data(MessageHeader header) const {
    const auto is_its_announcement = [&](const auto& it) {
      return !it.header.has_data() && it.header.id() == header.id() && it.header.tag() == header.tag();
    };
    if (Op* op = announced()[header.id()].find(is_its_announcement)) {
      announced()[header.id()].remove(*op);
      op == own_.cleared ? (void)(own_.cleared = nullptr) : own_.awaiting.remove(*op);
      op->header = header;
      own_.arriving.push(*op);
    } else if (Unexpected* entry = own_.unexpected[header.tag()].find(is_its_announcement)) {
      entry->header = header;
    }
  }

  /// The store is full only if the sender's graphs have more outstanding than its host may post.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool keep_unexpected(MessageHeader header) const {
    Unexpected* entry = own_.spare;
    if (entry != nullptr) {
      own_.spare = entry->in_table.next;
    } else {
      if (own_.stored == unexpected_limit) return false;
      if (own_.store == nullptr)  // NOLINTNEXTLINE(performance-no-int-to-ptr)
        own_.store = reinterpret_cast<Unexpected*>(load<Order::cpu_only>(&at_.host->stores[peer_]));
      entry = own_.store + own_.stored++;
    }
    entry->header = header;
    own_.unexpected[header.tag()].push(*entry);
    change(own_.unread, 1);
    return true;
  }

  PEERHEAP_HOST_DEVICE bool take_unexpected(Op& op) const {
    if (held(own_.unread) == 0) return false;
    const std::uint32_t tag = op.message.tag;
    Unexpected* entry = own_.unexpected[tag].find([tag](const Unexpected& it) { return it.header.tag() == tag; });
    if (entry == nullptr) return false;
    match(op, entry->header, shared_queue);
    own_.unexpected[tag].remove(*entry);
    entry->in_table.next = own_.spare;
    own_.spare = entry;
    change(own_.unread, minus_one);
    return true;
  }

  const Endpoint& at_;
  ReceiveState& own_;
  const ControlBlock& here_;
  int peer_;
  Job& job_;
};

}  // namespace peerheap::kernel::p2p
