// What a thread can do to the slots of one message. courier.hpp puts these together.
//
// Who writes what. The sender writes a slot and its label, and the receiver its receipt. Both count the slot's uses.
// Calls for different tags may run at once, so senders take a slot by a compare-and-swap on their private count.
//
// No fence is needed, since labels and packets carry the use as their flag.
//
// Why a slot can be reused. It is taken only when its receipt equals its count, and a receipt is written after all of
// the slot has been read. Labels and receipts are rewritten in each use, and compared with the count alone. Packets
// beyond a short message are not, so the sender clears the slot before its first use and twice in each lap.
#pragma once

#include "protocol/layout_code.hpp"
#include "protocol/message/args.hpp"

namespace peerheap::protocol {

using device::detail::Reason;

class Route {
 public:
  PEERHEAP_HOST_DEVICE Route(const DeliveryArgs& args, const Envelope& message) : args_(args), message_(message) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE const Board& own_board() const {
    return args_.comm.here<Board>(args_.boards)[message_.peer];
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Board& peers_board() const {
    return args_.comm.at<Board>(message_.peer, args_.boards)[args_.comm.rank];
  }

  /// How many of the tag's messages are done.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word number() const { return load<Order::relaxed>(&message_.state().messages); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word key() const { return Label::key(message_.tag, number()); }

  /// An express slot's receipt may be one ahead: some threads have sent the whole message, and it has been read, before
  /// the others look. For any other slot the count is then out of date, and `take` fails.
  [[nodiscard]] PEERHEAP_HOST_DEVICE static bool is_vacant(Word count, Word receipt) {
    return (receipt - count) % Parcel::uses <= 1;
  }

  /// A slot that is free, among this lane's share. Like the next two, it loads all that it needs at once.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Parcel vacancy(Lanes lanes, Slots slots, Word& count, bool& failed) const {
    PEERHEAP_NO_UNROLL
    for (auto slot = slots.first + static_cast<unsigned>(lanes.lane); slot < slots.end;
         slot += static_cast<unsigned>(lanes.size)) {
      count = load<Order::cpu_only>(&message_.ledger->uses[slot]);
      const Word receipt = load<Order::cpu_only>(&own_board().receipts[slot]);
      failed = has_failed(args_.comm);
      if (!failed && is_vacant(count, receipt)) return {slot, count + 1, message_.bytes};
    }
    return Parcel(no_offer);
  }

  /// The slot with this message, among this lane's share. If the sender's call differs, that is reported instead.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Parcel find(Lanes lanes, bool& failed) const {
    PEERHEAP_NO_UNROLL
    for (auto slot = static_cast<unsigned>(lanes.lane); slot < Slots::count;
         slot += static_cast<unsigned>(lanes.size)) {
      const Word use = load<Order::cpu_only>(&message_.ledger->uses[slot]) + 1;
      const Label label(load<Order::cpu_only>(&own_board().labels[slot]));
      const Word wanted = key();
      failed = has_failed(args_.comm);
      if (failed || !label.announces(use, wanted)) continue;
      if (begins_clean(use)) (void)load<Order::synchronizing>(&own_board().labels[slot]);
      const bool fits = message_.up_to ? label.bytes() <= message_.bytes : label.bytes() == message_.bytes;
      if (fits && label.element() == message_.element && layouts_match(label.layout(), message_.layout))
        return {slot, use, label.bytes()};
      give_up(args_, message_, Reason::mismatch, label);
      failed = true;
      break;
    }
    return Parcel(no_offer);
  }

  /// Of both of a tag's express slots, since which one is next is among the things to be loaded.
  struct ExpressState {
    Word number;
    WordPair uses;
    WordPair receipts;
    bool failed;

    [[nodiscard]] PEERHEAP_HOST_DEVICE Word next(WordPair both) const {
      return number % 2 == 0 ? both.first : both.second;
    }
    [[nodiscard]] PEERHEAP_HOST_DEVICE bool vacant() const { return is_vacant(next(uses), next(receipts)); }
    [[nodiscard]] PEERHEAP_HOST_DEVICE Parcel parcel(const Envelope& message) const {
      return {message.express + static_cast<std::uint32_t>(number % 2), next(uses) + 1, message.bytes};
    }
  };

  [[nodiscard]] PEERHEAP_HOST_DEVICE ExpressState look_at_express() const {
    return {number(),
            load<Order::cpu_only>(reinterpret_cast<const WordPair*>(&message_.ledger->uses[message_.express])),
            load<Order::cpu_only>(reinterpret_cast<const WordPair*>(&own_board().receipts[message_.express])),
            has_failed(args_.comm)};
  }

  /// For the lane that found it vacant at that count.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool take(Parcel parcel, Word count) const {
    return device::detail::replace(&message_.ledger->uses[parcel.slot()], count, count + 1);
  }

  /// For a slot that nobody else can want.
  PEERHEAP_HOST_DEVICE void count_use(Parcel parcel) const {
    store<Order::cpu_only>(&message_.ledger->uses[parcel.slot()], parcel.use());
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE static bool begins_clean(Word use) { return use % (Parcel::uses / 2) == 1; }

  PEERHEAP_HOST_DEVICE void clear(Lanes lanes, Parcel parcel) const {
    auto* words = reinterpret_cast<WordPair*>(message_.inbox + Slots::offset_of(parcel.slot()));
    const std::size_t room = parcel.slot() < Slots::small_count ? Slots::small_room : Slots::medium_room;
    PEERHEAP_NO_UNROLL
    for (auto i = static_cast<unsigned>(lanes.lane); i < room / sizeof(WordPair);
         i += static_cast<unsigned>(lanes.size))
      store<Order::relaxed>(&words[i], WordPair{});
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Label label_for(Parcel parcel, Word number) const {
    return {parcel, Label::key(message_.tag, number), message_.layout, message_.element};
  }

  template <Order order>
  PEERHEAP_HOST_DEVICE void write_label(Parcel parcel, Word number) const {
    store<order>(&peers_board().labels[parcel.slot()], label_for(parcel, number).words());
  }

  PEERHEAP_HOST_DEVICE void write_receipt(Parcel parcel) const {
    count_use(parcel);
    store<Order::cpu_only>(&peers_board().receipts[parcel.slot()], parcel.use());
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE DensePackets packets(Parcel parcel) const {
    return {message_.inbox + Slots::offset_of(parcel.slot()), parcel.use()};
  }

  /// The first item that this lane would pack, so that loading it can overlap with taking a slot.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Item head(Lanes lanes) const {
    return read(static_cast<std::uint32_t>(lanes.lane) * item_bytes);
  }

  PEERHEAP_HOST_DEVICE void pack(Lanes lanes, Parcel parcel, Item head) const {
    const DensePackets slot = packets(parcel);
    const auto step = static_cast<std::uint32_t>(lanes.size) * item_bytes;
    PEERHEAP_NO_UNROLL
    for (auto at = static_cast<std::uint32_t>(lanes.lane) * item_bytes; at < message_.bytes; at += step) {
      const Item next = read(at + step);
      slot.send(at, head);
      head = next;
    }
  }

  /// The sender has taken the slot and is filling it, so this is a short wait.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool unpack(Lanes lanes, Parcel parcel) const {
    const DensePackets slot = packets(parcel);
    const auto bytes = static_cast<std::uint32_t>(parcel.bytes());
    const auto step = static_cast<std::uint32_t>(lanes.size) * item_bytes;
    device::detail::Vigil vigil;
    PEERHEAP_NO_UNROLL
    for (auto at = static_cast<std::uint32_t>(lanes.lane) * item_bytes; at < bytes;) {
      // Two at a time, with no branch between their loads.
      const std::uint32_t second = at + step < bytes ? at + step : at;
      Item items[2];
      const bool arrived[2]{slot.poll(at, items[0]), slot.poll(second, items[1])};
      if (arrived[0] && arrived[1]) {
        items[0].write(message_.data + at, bytes - at);
        if (second != at) items[1].write(message_.data + second, bytes - second);
        at += 2 * step;
      } else if (const Reason reason = pause(vigil, args_, message_); reason != Reason::none) {
        give_up(args_, message_, reason, Label({}));
        return false;
      }
    }
    return true;
  }

  /// For one lane.
  PEERHEAP_HOST_DEVICE void complete(Parcel parcel, Word number) const {
    store<Order::relaxed>(&message_.state().messages, number + 1);
    if (message_.up_to) report_length(message_, static_cast<std::int64_t>(parcel.bytes() / message_.element_bytes));
  }

  PEERHEAP_HOST_DEVICE static void report_length(const Envelope& message, std::int64_t length) {
    for (std::int64_t* place : message.lengths) {
      if (place != nullptr) *place = length;
    }
  }

  PEERHEAP_HOST_DEVICE static Word describe_wait(const Envelope& mine) {
    return device::detail::pack_wait(
        device::detail::pack_call(mine.sends ? Operation::send : Operation::recv, mine.tag).word[0],
        load<Order::relaxed>(&mine.state().messages) + 1);
  }

  PEERHEAP_HOST_DEVICE static Reason pause(device::detail::Vigil& vigil, const DeliveryArgs& args,
                                           const Envelope& mine) {
    return vigil.pause(args.comm, [&] { return mine.peer; }, [&] { return describe_wait(mine); });
  }

  /// `theirs` is for a mismatch.
  PEERHEAP_COLD static void give_up(const DeliveryArgs& args, const Envelope& mine, Reason reason, Label theirs) {
    report(args.comm, {reason, mine.peer, load<Order::relaxed>(&mine.state().messages) + 1,
                       pack_message(mine.sends, mine.tag, mine.element, mine.bytes, mine.layout, mine.up_to),
                       pack_message(true, mine.tag, theirs.element(), theirs.bytes(), theirs.layout(), false)});
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE Item read(std::uint32_t at) const {
    return at < message_.bytes ? Item::read(message_.data + at, message_.bytes - at) : Item{};
  }

  const DeliveryArgs& args_;
  const Envelope& message_;
};

/// One whose peer has left; else the first receive, since a send that is stuck is more often its consequence.
PEERHEAP_COLD const Envelope& most_to_blame(const DeliveryArgs& args, MessageSet awaited, device::detail::Vigil vigil) {
  const Envelope* blamed = &args.messages[lowest(awaited)];
  for (MessageSet rest = awaited; rest != 0; rest &= rest - 1) {
    const Envelope& message = args.messages[lowest(rest)];
    if (vigil.has_left(message.peer)) return message;
    if (blamed->sends && !message.sends) blamed = &message;
  }
  return *blamed;
}

/// For one lane, after it has polled in vain for all of those messages. Returns false once it has given up.
PEERHEAP_HOST_DEVICE bool keep_waiting(const DeliveryArgs& args, device::detail::Vigil& vigil, MessageSet awaited) {
  const Envelope* blamed = nullptr;
  const Reason reason = vigil.pause(
      args.comm, [&] { return (blamed = &most_to_blame(args, awaited, vigil))->peer; },
      [&] { return Route::describe_wait(*blamed); });
  if (reason != Reason::none) Route::give_up(args, *blamed, reason, Label({}));
  return reason == Reason::none;
}

}  // namespace peerheap::protocol
