// The memory through which one rank's messages reach another, and the words that describe them.
//
// A sender appends a header for each message to a queue in the receiver's control block. All messages with one tag take
// the same queue, which keeps them in order. The first few tags get a queue of their own, and the others share one.
// An eager message's data goes, as packets, into a slot of the receiver's inbox. A large message, or one that finds no
// free slot, is only announced, and its data follows later. buffered.hpp has a third way, for middle sizes.
//
// Who writes what. The sender writes headers, slots, the ring and `filled`. The receiver writes the rest of the
// sender's control block. Headers and packets carry their own flags, so they need no fence.
//
// Why memory can be reused. A header's place is reused once `consumed` has passed it, and a shared slot once its ack
// has come. A queue's own slots take turns, and the receiver consumes a header there only after it has read the data.
// Each lap rewrites every header, but not the packets beyond a short message. So the sender clears a slot before its
// first use and twice in each lap of the packets' flags, and then releases the header.
#pragma once

#include "kernel/dense_packets.hpp"
#include "peerheap/limits.hpp"

namespace peerheap::kernel::p2p {

/// An inbox has a part for each size of message, which is allocated when a pair first needs it.
/// The part for large ones is a ring. Those among them that are not too large may take a buffer instead.
enum class SizeClass : std::uint8_t { tiny, small, medium, large, buffered };
inline constexpr int size_classes = 5;
inline constexpr int eager_classes = 3;

PEERHEAP_HOST_DEVICE constexpr Word most_bytes(SizeClass size) {
  if (size == SizeClass::tiny) return 512;
  return size == SizeClass::small ? 4096 : eager_limit;
}

PEERHEAP_HOST_DEVICE constexpr SizeClass class_of(Word bytes) {
  if (bytes <= most_bytes(SizeClass::tiny)) return SizeClass::tiny;
  if (bytes <= most_bytes(SizeClass::small)) return SizeClass::small;
  return bytes <= eager_limit ? SizeClass::medium : SizeClass::large;
}

inline constexpr std::uint32_t tag_queues = 4;
inline constexpr std::uint32_t shared_queue = tag_queues;
inline constexpr std::uint32_t queue_depth = 256;

/// The queue that a tag has to itself, if it is the first of its sender's tags to ask for it.
PEERHEAP_HOST_DEVICE constexpr std::uint32_t queue_for(std::uint32_t tag) { return tag % tag_queues; }

/// The slots of one eager size.
struct Slots {
  static constexpr std::uint32_t per_queue = 2;
  static constexpr std::uint32_t reserved = per_queue * tag_queues;  // for a message whose receive is waiting
  static constexpr std::uint32_t first_shared = reserved + 1;
  static constexpr std::uint32_t most = first_shared + 216;

  PEERHEAP_HOST_DEVICE static constexpr std::uint32_t count(SizeClass size) {
    return size == SizeClass::medium ? first_shared + 32 : most;
  }
  PEERHEAP_HOST_DEVICE static constexpr std::uint32_t room(SizeClass size) {
    return static_cast<std::uint32_t>(DensePackets::room_for(most_bytes(size)));
  }
};

/// A slot, and which use of it this is.
struct SlotUse {
  std::uint32_t slot;
  std::uint32_t use;
  bool cleared;  // just now, so that the receiver must acquire the header

  PEERHEAP_HOST_DEVICE static SlotUse of_queue(std::uint32_t queue, std::uint32_t position) {
    return {(queue * Slots::per_queue) + (position % Slots::per_queue), position / Slots::per_queue, false};
  }
};

/// Its two words may arrive apart, so each starts with two bits that tell the queue's laps apart. The first goes on
/// with the tag, layout and element, and the second with the kind, the id of an announced message or the number of a
/// buffer, and the size and slot.
class MessageHeader {
 public:
  enum class Kind : std::uint8_t { with_data, announcement, late_data, buffered };

  static constexpr std::uint32_t ids = 1U << 18;

  MessageHeader() = default;
  PEERHEAP_HOST_DEVICE explicit MessageHeader(WordPair words) : first_(words.first), second_(words.second) {}
  PEERHEAP_HOST_DEVICE MessageHeader(std::uint32_t tag, std::uint32_t layout, std::uint8_t element, Word bytes)
      : first_((Word{tag} << 30) | (Word{layout} << 7) | element), second_(bytes) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE MessageHeader in(SlotUse at) const {
    return with((Word{at.cleared} << 59) | (Word{at.slot} << 33) | (at.use % DensePackets::lap << 18));
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE MessageHeader as(Kind kind, std::uint32_t id) const {
    return with((static_cast<Word>(kind) << 60) | (Word{id} << 41));
  }

  /// As it is written at that position of a queue.
  [[nodiscard]] PEERHEAP_HOST_DEVICE WordPair words_at(std::uint32_t position) const {
    return {first_ | (lap_of(position) << 62), second_ | (lap_of(position) << 62)};
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_at(std::uint32_t position) const {
    return first_ >> 62 == lap_of(position) && second_ >> 62 == lap_of(position);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t tag() const { return bits(first_, 30, 31); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t layout() const { return bits(first_, 7, 23); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint8_t element() const {
    return static_cast<std::uint8_t>(bits(first_, 0, 7));
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Kind kind() const { return static_cast<Kind>(bits(second_, 60, 2)); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_buffered() const { return kind() == Kind::buffered; }

  /// As packets in a slot.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has_data() const { return bits(second_, 60, 1) == 0; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t id() const { return bits(second_, 41, 18); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word bytes() const {
    return has_data() ? bits(second_, 0, 18) : second_ % (Word{1} << 41);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE SlotUse place() const {
    return {bits(second_, 33, 8), bits(second_, 18, 15), bits(second_, 59, 1) != 0};
  }

 private:
  PEERHEAP_HOST_DEVICE static Word lap_of(std::uint32_t position) { return 1 + (position / queue_depth % 2); }
  PEERHEAP_HOST_DEVICE static std::uint32_t bits(Word word, int from, int count) {
    return static_cast<std::uint32_t>((word >> from) % (Word{1} << count));
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE MessageHeader with(Word more) const {
    return MessageHeader({first_, second_ | more});
  }

  Word first_;
  Word second_;
};

/// The most blocks that share a large message, and the chunks that each of them can have in the ring.
inline constexpr std::uint32_t channel_limit = 64;
inline constexpr std::uint32_t ring_rows = 4;

/// What one peer writes into a rank's workspace.
struct alignas(128) ControlBlock {
  // As a sender.
  WordPair headers[tag_queues + 1][queue_depth];
  Word filled[ring_rows][channel_limit];

  // As a receiver.
  alignas(128) Word consumed[tag_queues + 1];  // how many headers of each queue, in 32 bits
  Word clear_to_send;                          // a count, then the tag and id of the announced message that it wants
  Word closed;                                 // it will consume no more
  Word acks[eager_classes][Slots::most];       // the last use of each slot that it has read
  Word drained[ring_rows][channel_limit];
};

struct ClearToSend {
  Word word;

  PEERHEAP_HOST_DEVICE static ClearToSend of(std::uint32_t count, MessageHeader announced) {
    return {(Word{count} << 50) | (Word{1} << 49) | (Word{announced.tag()} << 18) | announced.id()};
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t tag() const { return (word >> 18) % (Word{1} << 31); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t id() const { return word % MessageHeader::ids; }
};

static_assert(eager_limit < (1U << 18) && Slots::most <= 256 && queue_depth >= 216 + 32);

}  // namespace peerheap::kernel::p2p
