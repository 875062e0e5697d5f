// The ring through which a large message streams. There is one for each sender, and the receiver clears one message at
// a time for it, once that has its receive.
//
// The message is cut into rows, and a row into one chunk for each channel. Any block of any kernel may claim a
// channel's next chunk, but only once that can be moved without waiting. So one block at each end is enough, and more
// are faster.
//
// Who writes what. The sender releases `filled` for a chunk's place in the ring, and the receiver `drained`, which lets
// the place be filled again. Both hold the message's count and the row, so none is stale. The first rows need only the
// clear-to-send, which the receiver releases after all its reads of the message before.
//
// A receiver moves a buffered message in the same way. All its chunks are there from the start, so it uses no flags.
#pragma once

#include "ops/p2p/device/args.hpp"

namespace peerheap::kernel::p2p {

/// Where the chunks of one message lie.
struct Rows {
  static constexpr std::uint32_t in_segment = ring_rows / 2;  // for a copy engine, whose copies should be long

  Word bytes;
  std::uint32_t channels;
  std::uint32_t chunk;

  PEERHEAP_HOST_DEVICE static Rows of(const Endpoint& at, Word bytes) {
    if (bytes >= Word{at.chunk_bytes} * at.channels) return {bytes, at.channels, at.chunk_bytes};
    return {bytes, at.channels, ((static_cast<std::uint32_t>(bytes - 1) / at.channels) + 512) / 512 * 512};
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word row_bytes() const { return Word{chunk} * channels; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has(std::uint32_t row) const { return row * row_bytes() < bytes; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word count() const {
    return bytes <= row_bytes() ? 1 : ((bytes - 1) / row_bytes()) + 1;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::size_t in_ring(std::uint32_t row, std::uint32_t channel = 0) const {
    return (row % ring_rows * row_bytes()) + (std::size_t{channel} * chunk);
  }
};

/// A claimed chunk.
struct RingChunk {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
  Word* flag;  // null if the other end will not look
  Word stamp;
  Word* moved;

  /// For one lane, once all have copied.
  PEERHEAP_HOST_DEVICE void pass_on() const {
    device::detail::flush_gpu_writes();
    if (flag != nullptr) store<Order::cpu_only>(flag, stamp);
    accumulate(moved, 1);
  }
};

/// What a block has seen of one channel. The Transfer stays as it is while a chunk is unclaimed, so a claim that
/// succeeds shows that this is still right.
struct ChannelView {
  static constexpr Word none = 0;

  Word next = none;  // the stamp of its next chunk
  Word bytes = 0;
  std::byte* own = nullptr;
  std::byte* ring = nullptr;
  std::uint32_t channel = 0;
  int peer = 0;
};

/// One end of it. Only `look`, `claim` and the calls for a copy engine may be made without the lock.
class Ring {
 public:
  PEERHEAP_HOST_DEVICE Ring(const Endpoint& at, int peer, bool sends)
      : at_(at),
        state_(*at.state),
        side_(state_.side(peer, sends)),
        transfer_(state_.with(peer).transfers[sends]),
        peer_(peer),
        sends_(sends) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE Op* op() const { return side_.streaming; }

  PEERHEAP_HOST_DEVICE void begin(Op& op, Word bytes, std::byte* ring, bool buffered = false) const {
    const Word begun = side_.begun + 1;
    const Word transfers = side_.transfers + (buffered ? 0 : 1);
    const Word count = buffered ? begun | (buffered_bit >> row_bits) : transfers;
    const Word streaming = held(state_.streaming[sends_]) | (Word{1} << peer_);
    const Word other_way = held(state_.streaming[!sends_]);
    const bool has_requests = state_.totals.in_background != 0;
    const Rows all = Rows::of(at_, bytes);
    const std::uint32_t channels = op.message.by_engine ? 0 : all.channels;
    store<Order::relaxed>(&transfer_.data, reinterpret_cast<Word>(op.message.data));
    store<Order::relaxed>(&transfer_.moved, 0);
    store<Order::relaxed>(&transfer_.bytes, bytes);
    store<Order::relaxed>(&transfer_.ring, reinterpret_cast<Word>(ring));
    device::detail::flush_within_gpu();
    for (std::uint32_t channel = 0; channel < channels; channel += 2) {
      store<Order::cpu_only>(reinterpret_cast<WordPair*>(&transfer_.next_row[channel]),
                             {stamp(count, 0), channel + 1 < channels ? stamp(count, 0) : none});
    }
    store<Order::cpu_only>(&state_.streaming[sends_], streaming);
    side_.transfers = transfers;
    side_.begun = begun;
    side_.streaming = &op;
    side_.chunks = all.count() * all.channels;  // the last row's count even if they are empty
    if (has_requests) tell_host(streaming | other_way);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_complete() const {
    if (load<Order::relaxed>(&transfer_.moved) != side_.chunks) return false;
    return load<Order::synchronizing>(&transfer_.moved) != 0;
  }

  PEERHEAP_HOST_DEVICE void end() const {
    const Word streaming = held(state_.streaming[sends_]) & ~(Word{1} << peer_);
    const Word other_way = held(state_.streaming[!sends_]);
    const bool has_requests = state_.totals.in_background != 0;
    side_.streaming = nullptr;
    store<Order::relaxed>(&state_.streaming[sends_], streaming);
    if (has_requests) tell_host(streaming | other_way);
  }

  /// Ends it early, once the chunks that have been claimed are moved.
  PEERHEAP_HOST_DEVICE void abandon() const {
    const Word claimed = count_claimed([&](std::uint32_t channel) {
      Word next = load<Order::relaxed>(&transfer_.next_row[channel]);
      while (!device::detail::replace(&transfer_.next_row[channel], next, none))
        next = load<Order::relaxed>(&transfer_.next_row[channel]);
      return next;
    });
    for (device::detail::Backoff backoff;
         !op()->message.by_engine && load<Order::synchronizing>(&transfer_.moved) != claimed;)
      backoff.pause();
    end();
  }

  /// Grows while the pair's large messages move.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word progress() const {
    return (side_.begun << 32) + load<Order::relaxed>(&transfer_.moved);
  }

  /// Whether this end has work that does not need the other. A copy engine's is not known here.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_busy() const {
    const Word moved = load<Order::synchronizing>(&transfer_.moved);
    bool movable = false;
    const Word claimed = count_claimed([&](std::uint32_t channel) {
      const Word next = load<Order::synchronizing>(&transfer_.next_row[channel]);
      movable = movable || (next != none && can_move(channel, next));
      return next;
    });
    return !op()->message.by_engine && (movable || claimed != moved);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE ChannelView look(std::uint32_t channel) const {
    const Word next = load<Order::synchronizing>(&transfer_.next_row[channel]);
    if (next == none) return {};
    return {next, load<Order::relaxed>(&transfer_.bytes), address(transfer_.data), address(transfer_.ring), channel,
            peer_};
  }

  /// Brings the view up to date if it succeeds, and empties it if another block has got ahead.
  PEERHEAP_HOST_DEVICE bool claim(ChannelView& view, RingChunk& chunk) const {
    const Word next = view.next;
    const std::uint32_t row = row_of(next);
    if (!can_move(view.channel, next)) return false;
    const Rows all = Rows::of(at_, view.bytes);
    const Range part = share_of(all.bytes, all.chunk, (std::size_t{row} * all.channels) + view.channel);
    std::byte* const own = view.own + part.begin;
    std::byte* const ring = view.ring + (is_buffered(next) ? part.begin : all.in_ring(row, view.channel));
    if (sends_) prefetch_to_l2(own, static_cast<std::uint32_t>(part.bytes));
    const Word after = all.has(row + 1) ? next + 1 : none;
    const bool claimed = device::detail::replace(&transfer_.next_row[view.channel], next, after);
    view.next = claimed ? after : none;
    if (claimed)
      chunk = {sends_ ? ring : own,
               sends_ ? own : ring,
               part.bytes,
               is_buffered(next) ? nullptr : flag_for(all, view.channel, row),
               next,
               &transfer_.moved};
    return claimed;
  }

  /// For a copy engine: whether this lane's share of a segment can be moved.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool can_move_segment(Lanes lanes, std::uint32_t segment) const {
    bool can = true;
    for_chunks_of(lanes, segment, [&](std::uint32_t channel, Word next) { can = can && can_move(channel, next); });
    return can;
  }

  PEERHEAP_HOST_DEVICE void pass_on_segment(Lanes lanes, std::uint32_t segment) const {
    for_chunks_of(lanes, segment, [&](std::uint32_t channel, Word next) {
      RingChunk{nullptr, nullptr, 0, flag_for(rows(), channel, row_of(next)), next, &transfer_.moved}.pass_on();
    });
  }

 private:
  static constexpr Word none = ChannelView::none;
  static constexpr int row_bits = 24;
  static constexpr Word buffered_bit = Word{1} << 63;  // in a stamp

  /// It is never `none`.
  PEERHEAP_HOST_DEVICE static Word stamp(Word count, std::uint32_t row) { return (count << row_bits) + row + 1; }
  PEERHEAP_HOST_DEVICE static bool is_buffered(Word stamp) { return (stamp & buffered_bit) != 0; }
  PEERHEAP_HOST_DEVICE static std::uint32_t row_of(Word stamp) { return (stamp - 1) % (Word{1} << row_bits); }

  PEERHEAP_HOST_DEVICE static std::byte* address(const Word& word) {
    return reinterpret_cast<std::byte*>(load<Order::relaxed>(&word));  // NOLINT(performance-no-int-to-ptr)
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Rows rows() const { return Rows::of(at_, load<Order::relaxed>(&transfer_.bytes)); }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool can_move(std::uint32_t channel, Word next) const {
    const std::uint32_t row = row_of(next);
    const ControlBlock& block = at_.from(peer_);
    if (sends_ ? row < ring_rows : is_buffered(next)) return true;
    // Not a choice of array that is then indexed: under UBSan, GCC 12 indexes a copy of it.
    const Word flag = load<Order::synchronizing>(sends_ ? &block.drained[row % ring_rows][channel]
                                                        : &block.filled[row % ring_rows][channel]);
    return flag == (sends_ ? next - ring_rows : next);
  }

  /// A flag that nobody waits for could land late, on top of the next message's.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* flag_for(const Rows& all, std::uint32_t channel, std::uint32_t row) const {
    if (!sends_ && !all.has(row + ring_rows)) return nullptr;
    ControlBlock& block = at_.to(peer_);
    return sends_ ? &block.filled[row % ring_rows][channel] : &block.drained[row % ring_rows][channel];
  }

  template <class NextOf>
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word count_claimed(NextOf next_of) const {
    const Word row_count = rows().count();
    Word claimed = 0;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t channel = 0; channel < at_.channels; ++channel) {
      const Word next = next_of(channel);
      claimed += next == none ? row_count : row_of(next);
    }
    return claimed;
  }

  template <class Function>
  PEERHEAP_HOST_DEVICE void for_chunks_of(Lanes lanes, std::uint32_t segment, Function function) const {
    const Rows all = rows();
    const Word count = side_.transfers;
    PEERHEAP_NO_UNROLL
    for (auto i = static_cast<unsigned>(lanes.lane); i < Rows::in_segment * all.channels;
         i += static_cast<unsigned>(lanes.size)) {
      const std::uint32_t row = (segment * Rows::in_segment) + (i / all.channels);
      if (all.has(row)) function(i % all.channels, stamp(count, row));
    }
  }

  /// So that it gives a relaunch more than one block.
  PEERHEAP_HOST_DEVICE void tell_host(Word streaming) const { store<Order::relaxed>(&at_.host->streaming, streaming); }

  const Endpoint& at_;
  EngineState& state_;
  Side& side_;
  Transfer& transfer_;
  int peer_;
  bool sends_;
};

/// Finds chunks in one channel of a rank's transfers. Directions take turns, and so do peers when one has nothing to
/// move.
class ChunkFinder {
 public:
  PEERHEAP_HOST_DEVICE bool claim(const Endpoint& at, std::uint32_t channel, RingChunk& chunk) {
    const WordPair streaming = load<Order::relaxed>(reinterpret_cast<const WordPair*>(at.state->streaming));
    PEERHEAP_NO_UNROLL
    for (int turn = 0; turn < 2; ++turn) {
      sends_ = !sends_;
      ChannelView& view = views_[sends_];
      const int last = view.peer;
      if (view.channel != channel) view.next = ChannelView::none;
      if (view.next != ChannelView::none && Ring(at, last, sends_).claim(view, chunk)) return true;
      Word untried = sends_ ? streaming.second : streaming.first;
      // Another block may have moved what this one waits for, so now and then it looks afresh.
      if (view.next != ChannelView::none && ++misses_ % 7 != 0) {
        untried &= ~(Word{1} << last);
      } else {
        view.next = ChannelView::none;
      }
      PEERHEAP_NO_UNROLL
      while (untried != 0) {
        const Ring ring(at, take_next(untried, last), sends_);
        const ChannelView found = ring.look(channel);
        if (found.next == ChannelView::none) continue;
        view = found;
        if (ring.claim(view, chunk)) return true;
      }
    }
    return false;
  }

  /// Whether that channel had chunks left.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has_prospects() const { return (views_[0].next | views_[1].next) != 0; }

 private:
  ChannelView views_[2];
  std::uint32_t misses_ = 0;
  bool sends_ = false;
};

/// Moves chunks until `claim(idle, chunk)` gives none to a block that is idle. The first lane claims and signals while
/// the other warps copy, which hides the fences.
template <Group G, class Claim>
PEERHEAP_HOST_DEVICE void move_chunks(const G& group, RingChunk (&shared)[2], Claim claim) {
  const int spared = group.size() > warp_size ? warp_size : static_cast<int>(group.size() > 1);
  const Lanes copiers{group.lane() - spared, group.size() - spared};
  bool copied = false;
  bool copying = false;
  PEERHEAP_NO_UNROLL
  for (int turn = 0;; turn ^= 1) {
    RingChunk& other = shared[turn ^ 1];
    bool claimed = false;
    if (group.lane() == 0) {
      if (copied) other.pass_on();
      claimed = claim(!copying, other);
    }
    if (copying && copiers.lane >= 0) copy(copiers, shared[turn].to, shared[turn].from, shared[turn].bytes);
    copied = copying;
    copying = !group.all(!claimed);
    if (!copied && !copying) return;
  }
}

}  // namespace peerheap::kernel::p2p
