// A rank's private record of the sends and receives that have been posted and are not complete.
//
// Any of its kernels may work on any of them, under one lock. A Word here is also read without the lock.
#pragma once

#include "ops/p2p/device/list.hpp"
#include "ops/p2p/device/wire.hpp"

namespace peerheap::kernel::p2p {

inline constexpr std::uint8_t any_peer = rank_limit;

/// A send or a receive as the host describes it.
struct alignas(16) Descriptor {
  std::byte* data;
  Word bytes;
  std::byte* slots;      // the part of the receiver's inbox for its size
  std::int64_t* length;  // where a receive is to report its elements, if anywhere
  std::uint32_t tag;
  std::uint32_t layout;
  std::uint8_t peer;
  std::uint8_t queue;    // for a receive, the one that the tag may have to itself
  std::uint8_t element;  // a number for its type
  std::uint8_t element_bytes;
  bool sends;
  bool up_to;
  bool floating;
  bool by_engine;  // it is large, and copies between the launches move it

  [[nodiscard]] PEERHEAP_HOST_DEVICE MessageHeader header() const { return {tag, layout, element, bytes}; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool may_be_large() const { return bytes > eager_limit; }
};

/// What the host learns of one message of a request. The eager kernel leaves it as it is: not pending.
struct Outcome {
  static constexpr Word failed = ~Word{0};
  static constexpr Word cancelled = failed - 1;

  /// It is not 0.
  PEERHEAP_HOST_DEVICE static Word received(int sender, Word bytes) {
    return (static_cast<Word>(sender + 1) << 56) | bytes;
  }
  static int sender_of(Word result) { return static_cast<int>(result >> 56) - 1; }
  PEERHEAP_HOST_DEVICE static Word bytes_of(Word result) { return result % (Word{1} << 56); }

  Word pending;
  Word result;   // of a receive: one of those three
  Word awaited;  // from the host, in a request's first: its wait comes next. A graph leaves that to the post
};

struct Op {
  Descriptor message;
  Op* first;         // of its call
  Outcome* outcome;  // null in a blocking call
  Links<Op> among_all;
  Links<Op> in_table;
  Links<Op> in_line;
  MessageHeader header;  // once a send is announced, or a receive matched
  Word order;            // of posting
  std::uint32_t number;  // among the rank's messages with this peer and direction
  std::uint8_t peer;     // a receive's sender, once it is matched
  std::uint8_t queue;    // in which that header came
  bool pending;
  bool announced;      // a send, without its data
  bool matched;        // a receive
  bool in_background;  // its call does not wait for it

  // In the first of a call.
  Word remaining;
  Word remaining_large;
  Word arrivals;    // of the eager kernel's blocks
  Word departures;  // of blocks that leave the rest to its next launch
};

/// A header that came before its receive.
struct Unexpected {
  MessageHeader header;
  Links<Unexpected> in_table;
};

/// Beside a sender's requests there are its blocking calls, and the messages that it has left in slots.
inline constexpr std::uint32_t unexpected_limit = request_limit + 992;

using Line = List<Op, &Op::in_line>;
using OpTable = HashTable<Op, &Op::in_table>;

/// The large message that has a pair's ring. See ring.hpp.
struct alignas(128) Transfer {
  Word next_row[channel_limit];
  Word moved;  // chunks
  Word data;
  Word bytes;
  Word ring;
};

/// How far one end has got in a queue. It is one word, so that the eager kernel sees all of it at once.
struct Cursor {
  static constexpr Word step = Word{1} << 32;
  static constexpr Word cleared = Word{1} << 30;  // for a sender: the first of the queue's slots in the tiny class
  static constexpr std::uint32_t clear_every = DensePackets::lap / 2;

  Word word;

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t position() const { return static_cast<std::uint32_t>(word >> 32); }

  /// The pending messages that may want the queue. While there are any, it is the progress engine's.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t waiting() const { return word % (Word{1} << 24); }

  /// The bit that says that the next slot has been cleared lately.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word clean_bit(SizeClass size) const {
    return cleared >> ((Slots::per_queue * static_cast<unsigned>(size)) + (position() % Slots::per_queue));
  }

  /// A sender's, one message later.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Cursor advanced() const {
    const Cursor next{word + step};
    return next.position() % clear_every == 0 ? Cursor{next.word - (next.word % step) + waiting()} : next;
  }
};

/// What sending and receiving have in common. What each round reads lies together, in two lines of the cache.
struct alignas(128) Side {
  Word cursors[tag_queues + 1];
  std::uint32_t pending;
  std::uint32_t numbered;  // the count of messages, less the positions in the tags' own queues
  std::byte* inbox[size_classes];
  Op* streaming;   // the large message that has the ring
  Word chunks;     // that it has
  Word transfers;  // how many have had the ring, which both ends agree on
  Word begun;      // the same with those that came from a buffer
};

struct SendState : Side {
  Line backlog[tag_queues + 1];
  Line unfilled[eager_classes];  // announced for want of a slot
  Word clear_to_send;            // the last that has been dealt with
  Word announcements;
  std::uint32_t unanswered;  // of those
  std::uint32_t unanswered_large;
  std::uint32_t next_slot[eager_classes];
  std::uint32_t uses[eager_classes][Slots::most];
};

struct ReceiveState : Side {
  Line awaiting;              // matched with an announcement, or with a buffered message
  Op* cleared;                // the one of those that its sender has been told to send, or whose buffer is being read
  Line arriving;              // their data is in a slot
  std::uint32_t held_queues;  // a bit for each whose next header has its data here
  std::uint32_t clearances;
  Word unread;  // how many are in `unexpected`
  Unexpected* store;
  Unexpected* spare;
  std::uint32_t stored;  // how much of the store has ever been used
  OpTable posted;        // by tag, and not matched
  HashTable<Unexpected, &Unexpected::in_table> unexpected;
};

struct PeerState {
  SendState sending;
  ReceiveState receiving;
  Transfer transfers[2];  // from the peer, and to it
  OpTable announced[2];  // by id: receives that have matched an eager announcement, and sends whose data is still to go
};

/// A PeerState for each rank follows it.
struct alignas(128) EngineState {
  Word next_turn;  // the lock
  Word turn;

  alignas(128) Word streaming[2];  // the peers with a Transfer from them, and to them
  Word remaining;                  // pending messages
  Word remaining_large;
  Word posts_with_poller;  // see progress.hpp
  Word latest_relaunch;

  /// The engine loads these at once, and stores them back.
  struct alignas(16) Totals {
    Word receiving;  // the peers with pending receives
    Word sending;
    Word posts;
    std::uint32_t in_background;
    std::uint32_t from_any;  // pending receives from any rank
  };

  alignas(128) Totals totals;
  List<Op, &Op::among_all> all;
  std::uint32_t numbered_from_any;
  bool abandoned;  // after a failure, only `all` is kept up
  OpTable posted_from_any;

  PEERHEAP_HOST_DEVICE PeerState& with(int peer) { return reinterpret_cast<PeerState*>(this + 1)[peer]; }
  PEERHEAP_HOST_DEVICE Side& side(int peer, bool sends) {
    return sends ? static_cast<Side&>(with(peer).sending) : with(peer).receiving;
  }
};

/// In host memory.
struct HostWords {
  static constexpr Word stopped = ~Word{0};  // as the heartbeat

  // From the host. It writes an address before it posts the first message that needs it.
  Word heartbeat;
  Word inboxes[rank_limit][2][size_classes];
  Word stores[rank_limit];

  // To the host.
  alignas(64) Word in_background;
  Word streaming;
  Word latest_relaunch;
};

}  // namespace peerheap::kernel::p2p
