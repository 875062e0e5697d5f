// The ring through which a large message streams. There is one for each sender, which the receiver grants to one
// message at a time, and only once both ends have come to it. So waits here are short, and no message blocks another.
//
// The message is cut into rows, and a row into one chunk for each strand. Block b of each end serves strand b.
//
// Who writes what. The receiver releases the grant, after all its reads for the last one. The sender releases how many
// chunks of a strand it has filled, and the receiver how many it has drained, which lets a place be filled again. Both
// counts carry the grant's number, and each message rewrites them all, so none is stale.
#pragma once

#include "protocol/message/route.hpp"

namespace peerheap::protocol {

/// Where the chunks of one message lie.
struct Rows {
  static constexpr std::uint32_t in_ring = 4;
  static constexpr std::uint32_t in_segment = in_ring / 2;  // for a copy engine, whose copies should be long

  Word bytes;
  std::uint32_t strands;
  std::uint32_t chunk;

  PEERHEAP_HOST_DEVICE static Rows of(const DeliveryArgs& args, Word bytes) {
    if (bytes >= Word{args.chunk_bytes} * args.strands) return {bytes, args.strands, args.chunk_bytes};
    return {bytes, args.strands, ((static_cast<std::uint32_t>(bytes - 1) / args.strands) + 512) / 512 * 512};
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word row_bytes() const { return Word{chunk} * strands; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has(std::uint32_t row) const { return row * row_bytes() < bytes; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::size_t in_inbox(std::uint32_t row, std::uint32_t strand = 0) const {
    return Slots::room + (row % in_ring * row_bytes()) + (std::size_t{strand} * chunk);
  }
};

class Pipe {
 public:
  /// A receive must have found its label.
  PEERHEAP_HOST_DEVICE Pipe(const DeliveryArgs& args, const Envelope& message)
      : args_(args),
        message_(message),
        route_(args, message),
        rows_(Rows::of(args, message.up_to ? message.state().parcel.bytes() : message.bytes)) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE const Rows& rows() const { return rows_; }

  /// For one lane of the receiver. Fails while another message has the ring, or while so many grids of this rank wait
  /// for their senders that one more could leave no room for a sender's. Loads that follow an acquire wait for it, so
  /// here and in `granted` it comes last.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool grant(bool failed) const {
    Word* lock = &message_.ledger->ring;
    const Word key = route_.key();
    const Word count = load<Order::synchronizing>(lock);
    if (failed || count % 2 != 0) return false;
    if (count_grants(1) >= args_.grant_limit || !device::detail::replace(lock, count, count + 1)) {
      (void)count_grants(~Word{0});
      return false;
    }
    store<Order::synchronizing>(&route_.peers_board().grant, numbered(count + 1) | key);
    return true;
  }

  PEERHEAP_HOST_DEVICE void revoke() const {
    const Word count = load<Order::relaxed>(&message_.ledger->ring);
    (void)count_grants(~Word{0});
    store<Order::relaxed>(&route_.peers_board().grant, 0);
    store<Order::synchronizing>(&message_.ledger->ring, count + 1);
  }

  /// In a grant: the receiver takes whole rows, by a copy engine.
  static constexpr Word to_engine = Word{1} << 63;

  /// The grant's number in the high bits, or 0 for a send that does not have it yet.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word granted() const {
    if (!message_.sends) return numbered(load<Order::relaxed>(&message_.ledger->ring));
    const Word key = route_.key();
    const Word grant = load<Order::synchronizing>(&route_.own_board().grant);
    return grant % keys == key ? grant - key : 0;
  }

  /// How many of the strand's chunks this end may have moved by now.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t allowance(Word grant, std::uint32_t strand) const {
    const Board& board = route_.own_board();
    const Word count = load<Order::synchronizing>(&(message_.sends ? board.drained : board.filled)[strand]) - grant;
    return (count < keys ? static_cast<std::uint32_t>(count) : 0) + (message_.sends ? Rows::in_ring : 0);
  }

  /// For one lane: starts a chunk that is to be sent on its way into the cache.
  PEERHEAP_HOST_DEVICE void fetch_ahead(std::uint32_t strand, std::uint32_t row) const {
    const Range part = part_of(strand, row);
    prefetch_to_l2(message_.data + part.begin, static_cast<std::uint32_t>(part.bytes));
  }

  PEERHEAP_HOST_DEVICE void copy_chunk(Lanes lanes, std::uint32_t strand, std::uint32_t row) const {
    const Range part = part_of(strand, row);
    std::byte* own = message_.data + part.begin;
    std::byte* ring = message_.inbox + rows_.in_inbox(row, strand);
    copy(lanes, message_.sends ? ring : own, message_.sends ? own : ring, part.bytes);
  }

  /// Tells the other end that the strand's chunks up to that of `row` have been moved.
  PEERHEAP_HOST_DEVICE void pass_on(Word grant, std::uint32_t strand, std::uint32_t row) const {
    Board& board = route_.peers_board();
    Word* count = &(message_.sends ? board.filled : board.drained)[strand];
    if (message_.sends || rows_.has(row + Rows::in_ring) || message_.by_engine) {
      store<Order::synchronizing>(count, grant + row + 1);
    } else if (!rows_.has(row + 1)) {
      store<Order::cpu_only>(count, grant + row + 1);  // the sender has nothing left that this could allow
    }
  }

 private:
  static constexpr Word keys = Word{1} << Label::key_bits;

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word numbered(Word count) const {
    return ((count << Label::key_bits) & ~to_engine) | (message_.by_engine ? to_engine : 0);
  }

  /// Returns how many there were.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word count_grants(Word change) const {
    return device::detail::add<Order::relaxed>(args_.grants, change);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Range part_of(std::uint32_t strand, std::uint32_t row) const {
    return share_of(rows_.bytes, rows_.chunk, (std::size_t{row} * rows_.strands) + strand);
  }

  const DeliveryArgs& args_;
  const Envelope& message_;
  Route route_;
  Rows rows_;
};

}  // namespace peerheap::protocol
