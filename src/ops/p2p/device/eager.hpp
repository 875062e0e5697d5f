// The quick way for a few short messages whose peers are on time: all move at once, each on blocks of its own.
//
// It takes no lock. The host runs the calls that have a peer, a direction and a tag in common one after another, so a
// tag's own queue is this kernel's unless its cursor says that earlier messages are pending. A block that finds it so,
// or its slot busy or its peer late, just says that. The last block then hands those messages to the progress engine,
// which begins them again. That is harmless: a slot that one block has found free stays free, so the engine writes the
// same header and packets to the same place.
#pragma once

#include "ops/p2p/device/progress.hpp"
#include "ops/p2p/device/tally.hpp"

namespace peerheap::kernel::p2p {

struct EagerKernel {
  using Args = CallWith<4>;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    args.at.comm.poll_pause_ns != 0 ? move<true>(group, grid, args) : move<false>(group, grid, args);
  }

 private:
  /// On pinned memory the loads of one word take turns, each with its own round trip. There one lane loads for its
  /// block.
  template <bool takes_turns, Group G>
  PEERHEAP_HOST_DEVICE static void move(const G& group, Grid grid, const Args& args) {
    int index = 0;
    int part = grid.block;
    PEERHEAP_NO_UNROLL
    for (; part >= blocks_of(args, index); ++index) part -= blocks_of(args, index);
    const Lanes lanes{(part * group.size()) + group.lane(), blocks_of(args, index) * group.size()};
    const Descriptor& message = args.messages[index];
    Word* const own_cursor = &args.at.state->side(message.peer, message.sends).cursors[message.queue];
    ControlBlock& here = args.at.from(message.peer);
    ControlBlock& there = args.at.to(message.peer);
    const SizeClass size = class_of(message.bytes);

    wait_for_stream(message.data, message.slots, message.header().words_at(0).first, own_cursor, &here, &there,
                    args.at.comm.counters, Slots::room(size));
    const Item head = message.sends ? Slot::head(lanes, message.data, message.bytes) : Item{};
    const Cursor cursor{load<Order::cpu_only>(own_cursor)};
    const Word consumed = takes_turns ? 0 : load<Order::cpu_only>(&here.consumed[message.queue]);
    const bool usable = !has_failed(args.at.comm) && cursor.waiting() == 0;
    SlotUse place = SlotUse::of_queue(message.queue, cursor.position());
    bool ok = false;
    if (message.sends) {
      const bool has_slot =
          takes_turns ? group.all(group.lane() != 0 || finds_slot(args, message, cursor,
                                                                  load<Order::cpu_only>(&here.consumed[message.queue])))
                      : finds_slot(args, message, cursor, consumed);
      if (usable && (cursor.word & cursor.clean_bit(size)) != 0 && has_slot) {
        if (lanes.lane == 0) {
          store<Order::cpu_only>(&there.headers[message.queue][cursor.position() % queue_depth],
                                 message.header().in(place).words_at(cursor.position()));
        }
        Slot(message.slots, message.bytes, place).pack(lanes, message.data, head);
        if (args.count == 1) admit_next_kernel();  // or else this block may yet wait for another's message
        ok = true;
      }
      ok = group.all(ok);
    } else {
      ok = receive<takes_turns>(group, lanes, args, message, cursor.position(), place, usable);
    }

    Tally tally{};
    if (group.lane() == 0) {
      tally = Tally::arrive<Order::cpu_only>(args, grid, index, ok);
      if (tally.is_done(index) && message.sends) {
        store<Order::cpu_only>(own_cursor, cursor.advanced().word);
      } else if (tally.is_done(index)) {
        store<Order::cpu_only>(&there.consumed[message.queue], cursor.position() + 1U);
        if (place.slot >= Slots::reserved)
          store<Order::cpu_only>(&there.acks[static_cast<int>(size)][place.slot], place.use);
        accumulate(own_cursor, Cursor::step);  // a receive with another tag may be counting itself in
      }
      if (args.has_poller && grid.block == 0) accumulate(&args.at.state->posts_with_poller, 1);
    }
    if (!group.all(!tally.leaves_work())) run_block(group, {0, 1, 0, 1}, args, args.messages, tally.done());
  }

  PEERHEAP_HOST_DEVICE static int blocks_of(const Args& args, int index) {
    return static_cast<int>(args.message_blocks >> (16 * index) & 0xFF);
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE static WordPair load_for_all(const G& group, const WordPair* header) {
    const bool loads = group.lane() == 0;
    const WordPair words = loads ? load<Order::cpu_only>(header) : WordPair{no_offer, no_offer};
    return {group.first(words.first, group.size()), group.first(words.second, group.size())};
  }

  /// A sender that has only just got ahead waits a moment, which takes less than the engine would.
  PEERHEAP_HOST_DEVICE static bool finds_slot(const Args& args, const Descriptor& message, Cursor cursor,
                                              Word consumed) {
    PEERHEAP_NO_UNROLL
    for (int poll = 0; !is_within(cursor.position(), consumed, Slots::per_queue); ++poll) {
      if (poll == 24 || !is_within(cursor.position(), consumed, Slots::per_queue + 1)) return false;
      consumed = load<Order::cpu_only>(&args.at.from(message.peer).consumed[message.queue]);
    }
    return true;
  }

  /// `place` starts as the queue's own slot, whose packets are polled beside the header, and becomes the header's.
  template <bool takes_turns, Group G>
  PEERHEAP_HOST_DEVICE static bool receive(const G& group, Lanes lanes, const Args& args, const Descriptor& message,
                                           std::uint32_t position, SlotUse& place, bool usable) {
    constexpr int polls = 5;
    const WordPair* const header_at = &args.at.from(message.peer).headers[message.queue][position % queue_depth];
    WordPair expected = message.header().in(place).words_at(position);
    DensePackets packets = Slot(message.slots, message.bytes, place).packets();
    const auto bytes = static_cast<std::uint32_t>(message.bytes);
    auto at = static_cast<std::uint32_t>(lanes.lane) * item_bytes;
    bool whole = false;
    PEERHEAP_NO_UNROLL
    for (int round = 0;; ++round) {
      const WordPair seen = takes_turns ? load_for_all(group, header_at) : WordPair{};
      PEERHEAP_NO_UNROLL
      for (int poll = 0; usable && !whole && poll < polls; ++poll) {
        const WordPair words = takes_turns ? seen : load<Order::cpu_only>(header_at);
        Item item;
        const bool arrived = packets.poll(at < bytes ? at : 0, item);
        if (words.first != expected.first || words.second != expected.second) {
          const MessageHeader header(words);
          if (!header.is_at(position) && takes_turns) break;
          if (!header.is_at(position)) continue;
          usable =
              header.tag() == message.tag && header.has_data() && !header.place().cleared && agrees(message, header);
          expected = words;
          place = header.place();
          packets = Slot(message.slots, message.bytes, place).packets();
          continue;
        }
        admit_next_kernel();
        if (arrived && at < bytes) {
          item.write(message.data + at, bytes - at);
          at += static_cast<std::uint32_t>(lanes.size) * item_bytes;
          poll = 0;
        }
        whole = at >= bytes;
      }
      if (group.all(whole)) return true;
      if (!group.all(usable && (group.lane() != 0 || may_go_on(args, message, round)))) return false;
    }
  }

  /// A round takes about 2 us on a GPU. If it gave up sooner than the engine answers, two ranks would keep making
  /// each other late. A blocking call with one block has the most, since it holds no more of the GPU than the engine
  /// would. A request has hardly any, unless its wait is the rank's next call.
  PEERHEAP_COLD static bool may_go_on(const Args& args, const Descriptor& message, int round) {
    int rounds = 16;
#if defined(__CUDA_ARCH__)
    rounds += static_cast<int>(message.bytes / 2048);
    if (args.role != Role::post && args.message_blocks == 1) rounds = 400;
#endif
    return round < rounds && (round != 1 || is_awaited(args)) && engine_is_idle(args.at, message.peer);
  }
};

}  // namespace peerheap::kernel::p2p
