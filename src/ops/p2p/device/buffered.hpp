// The quick way for a few messages of middle size. The sender copies each into one of the pair's two buffers, and does
// not wait for its receive.
//
// Like the eager kernel it takes no lock, uses the tags' own queues, and hands what it cannot do to the progress
// engine. All blocks work on each message, and on sends first.
//
// Who writes what. The buffers belong to one tag of the pair, which the sender's host picks. The message at position p
// of that tag's queue takes buffer p % 2, once `consumed` shows that the one at p - 2 has been read. Each block
// releases its part in the tally, and the last acquires those and releases the header. So a send that any block gives
// up has written no header, and the engine announces it as if nothing had happened. A receive that any block gives up
// has consumed nothing, and the engine copies all of it again.
#pragma once

#include "ops/p2p/device/progress.hpp"
#include "ops/p2p/device/tally.hpp"

namespace peerheap::kernel::p2p {

struct BufferedKernel {
  struct Args : CallWith<4> {
    std::byte* buffers[limit]{};  // the first of the two, for each message
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    if (args.has_poller && grid.block == 0 && group.lane() == 0) accumulate(&args.at.state->posts_with_poller, 1);
    const auto count = static_cast<int>(args.count);
    Tally tally{};
    PEERHEAP_NO_UNROLL
    for (int turn = 0, left = count; left != 0; ++turn) {
      const int index = turn < count ? turn : turn - count;
      if (args.messages[index].sends == (turn < count)) tally = move(group, grid, args, index, --left == 0);
    }
    if (!group.all(!tally.leaves_work()))
      run_block(group, {0, grid.blocks, 0, grid.pieces}, args, args.messages, tally.done(), /*is_alone=*/true);
  }

 private:
  /// Only the first lane gets the tally.
  template <Group G>
  PEERHEAP_HOST_DEVICE static Tally move(const G& group, Grid grid, const Args& args, int index, bool is_last) {
    const Descriptor& message = args.messages[index];
    Word* const own_cursor = &args.at.state->side(message.peer, message.sends).cursors[message.queue];
    const Cursor cursor{load<Order::cpu_only>(own_cursor)};
    const std::uint32_t position = cursor.position();
    // While the engine has earlier messages the cursor can move, and the lanes may have loaded different positions.
    const bool ok = group.all(cursor.waiting() == 0 && (group.lane() != 0 || is_ready(args, grid, index, position)));
    if (ok) {
      if (is_last) admit_next_kernel();
      const std::size_t share = ((message.bytes / static_cast<unsigned>(grid.blocks)) + 512) / 512 * 512;
      const Range part = block_share(grid, 0, message.bytes, share);
      std::byte* const own = message.data + part.begin;
      std::byte* const buffer =
          args.buffers[index] + (std::size_t{position % Slots::per_queue} * args.at.buffer_bytes) + part.begin;
      copy(lanes_of(group), message.sends ? buffer : own, message.sends ? own : buffer, part.bytes);
    }
    if (!group.all(ok) || group.lane() != 0)
      return group.lane() == 0 ? Tally::arrive<Order::cpu_only>(args, grid, index, false) : Tally{};

    ControlBlock& there = args.at.to(message.peer);
    const Tally tally = message.sends ? Tally::arrive<Order::synchronizing>(args, grid, index, true)
                                      : Tally::arrive<Order::cpu_only>(args, grid, index, true);
    if (tally.is_done(index) && message.sends) {
      store<Order::synchronizing>(
          &there.headers[message.queue][position % queue_depth],
          message.header().as(MessageHeader::Kind::buffered, position % Slots::per_queue).words_at(position));
      store<Order::cpu_only>(own_cursor, cursor.advanced().word);
    } else if (tally.is_done(index)) {
      store<Order::cpu_only>(&there.consumed[message.queue], position + 1U);
      accumulate(own_cursor, Cursor::step);  // a receive with another tag may be counting itself in
    }
    return tally;
  }

  /// Whether a send's buffer is free, or a receive's has its message. A call that is waited for gives its peer as long
  /// as the engine's blocks would. Only block 0 asks about that, since loads of one word of host memory take turns.
  PEERHEAP_HOST_DEVICE static bool is_ready(const Args& args, Grid grid, int index, std::uint32_t position) {
    const Descriptor& message = args.messages[index];
    if (has_failed(args.at.comm)) return false;
    const ControlBlock& here = args.at.from(message.peer);
    Stopwatch waited;
    std::uint32_t polls = 0;
    PEERHEAP_NO_UNROLL
    for (device::detail::Backoff backoff;; backoff.pause(args.at.comm.poll_pause_ns)) {
      if (message.sends) {
        if (is_within(position, load<Order::cpu_only>(&here.consumed[message.queue]), Slots::per_queue)) return true;
      } else if (const MessageHeader header(
                     load<Order::synchronizing>(&here.headers[message.queue][position % queue_depth]));
                 header.is_at(position)) {
        return header.is_buffered() && header.tag() == message.tag && agrees(message, header);
      }
      if (++polls % 16 != 0) continue;
      const bool may_wait = grid.block == 0 ? (polls > 16 || is_awaited(args)) && engine_is_idle(args.at, message.peer)
                                            : !Tally::has_setback(args, index);
      if (!may_wait || waited.exceeds(IdleLimit::helper)) return false;
    }
  }
};

}  // namespace peerheap::kernel::p2p
