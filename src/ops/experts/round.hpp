// One dispatch or combine, as one block sees it. A plan numbers them together, as rounds.
//
// Who writes what. Block b of a rank alone writes its Slot on each other rank, for block b there. It sends its Share in
// chunks, and after each it releases the slot's flag, which block b acquires. The flag has the round, the kind, how
// many chunks have gone, and a number that the kind gives. A block sends one chunk ahead of the one that it receives.
//
// Why a slot can be reused. Rounds take the halves of the inbox in turn. No rank ends round n + 1 without a flag of
// that round from every peer, which the peer raised after all its blocks had ended round n. So nobody reads what round
// n + 2 overwrites. Every round rewrites all flags of its half, so a stale one is always of round n - 2.
//
// The half of a call that receives is a Step, and checks the calls. The half that sends waits for nobody.
#pragma once

#include "kernel/step.hpp"
#include "ops/experts/warp.hpp"

namespace peerheap::kernel::experts {

struct Flag {
  static constexpr std::uint32_t number_mask = (1U << 23) - 1;

  Word word;

  PEERHEAP_HOST_DEVICE static Flag of(Word round, Kind kind, std::uint32_t number, std::uint32_t chunks) {
    return {(round << 48) | (static_cast<Word>(kind) << 47) | (Word{number} << 24) | chunks};
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t number() const { return (word >> 24) & number_mask; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has_reached(Flag wanted) const {
    return word >> 47 == wanted.word >> 47 && (word & 0xFFFFFF) >= (wanted.word & 0xFFFFFF);
  }
};

PEERHEAP_OUT_OF_LINE bool await_flag(const Collective& collective, Word sequence, int peer, const Word* flag,
                                     Flag wanted) {
  return wait_for_writer(collective, sequence, peer,
                         [&] { return Flag{load<Order::relaxed>(flag)}.has_reached(wanted); });
}

/// In shared memory, by rank.
struct Peers {
  Slot to[rank_limit];
  Slot from[rank_limit];
  Share share[rank_limit];  // this block's, of that rank's tokens

  /// It touches no memory but this, so it can run while the stream's earlier kernels do.
  PEERHEAP_HOST_DEVICE void find_slots(Lanes lanes, Grid grid, const Args& args, Kind kind) {
    for (auto rank = static_cast<std::uint32_t>(lanes.lane); rank < args.ranks;
         rank += static_cast<unsigned>(lanes.size)) {
      to[rank] = args.inboxes.slot(kind, grid, args.inboxes.self, rank);
      from[rank] = args.inboxes.slot(kind, grid, rank, args.inboxes.self);
    }
  }
};

template <Group G>
class Round {
 public:
  /// After `wait_for_stream`.
  PEERHEAP_HOST_DEVICE Round(Step<G>& current, const Args& given, Peers& table, Kind kind)
      : step(current),
        args(given),
        peers(table),
        kind_(kind),
        number_(load<Order::relaxed>(&args.rounds[step.grid().block])) {}

  /// Moves the slots that `find_slots` has found to this round's half. They are ready after the next `sync`.
  PEERHEAP_HOST_DEVICE void choose_half() const {
    for_each(args.ranks, [&](std::uint32_t rank) {
      const std::size_t shift = number_ % 2 == 0 || args.inboxes.is_staged(rank) ? 0 : args.inboxes.half_bytes;
      peers.to[rank] = {peers.to[rank].control + shift, peers.to[rank].data + shift};
      peers.from[rank] = {peers.from[rank].control + shift, peers.from[rank].data + shift};
    });
  }

  /// The most tokens and columns that this block has of any rank. For whole warps.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Share largest_share() const {
    const Share* shares = peers.share;
    return {0, largest_of(lane(), args.ranks, [&](std::uint32_t rank) { return shares[rank].tokens; }), 0,
            largest_of(lane(), args.ranks,
                       [&](std::uint32_t rank) { return shares[rank].tokens != 0 ? shares[rank].columns : 0; })};
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t self() const { return args.inboxes.self; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t lane() const {
    return static_cast<std::uint32_t>(step.group().lane());
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t lanes() const {
    return static_cast<std::uint32_t>(step.group().size());
  }

  /// Tells a dispatch's route from those of the plan's other rounds and of other plans. Never 0.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t stamp() const {
    return plan_stamp() | static_cast<std::uint32_t>(number_ % stamped_rounds);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_of_this_plan(std::uint32_t stamp) const {
    return stamp / stamped_rounds == plan_stamp() / stamped_rounds;
  }

  template <class Job>
  PEERHEAP_HOST_DEVICE void for_each(std::uint32_t count, Job job) const {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t i = lane(); i < count; i += lanes()) job(i);
  }

  /// The same from the block's last thread, so that it runs beside what the first ones do.
  template <class Job>
  PEERHEAP_HOST_DEVICE void for_each_from_top(std::uint32_t count, Job job) const {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t i = lanes() - 1 - lane(); i < count; i += lanes()) job(i);
  }

  /// Shares out so many rows among the warps, in tiles. Calls `job(row, at)` with this lane's first byte of each tile.
  template <class Job>
  PEERHEAP_HOST_DEVICE void for_each_tile(std::uint32_t rows, std::uint32_t bytes, std::uint32_t tile_bytes,
                                          Job job) const {
    const std::uint32_t tiles = most((bytes + tile_bytes - 1) / tile_bytes, 1);
    const std::uint32_t warps = lanes() / Lockstep::size;
    const std::uint32_t warp = lane() / Lockstep::size;
    const std::uint32_t row_step = quotient(warps, tiles);
    const std::uint32_t tile_step = warps - (row_step * tiles);
    PEERHEAP_NO_UNROLL
    for (std::uint32_t row = quotient(warp, tiles), tile = warp - (row * tiles); row < rows;) {
      job(row, (tile * tile_bytes) + (lane() % Lockstep::size * 16));
      row += row_step + (tile + tile_step >= tiles ? 1 : 0);
      tile += tile_step - (tile + tile_step >= tiles ? tiles : 0);
    }
  }

  /// For all threads. Releases what the block has written for so many chunks.
  PEERHEAP_HOST_DEVICE void raise_flags(std::uint32_t number, std::uint32_t chunks) const {
    if (!step.sync()) return;
    for_each(args.ranks, [&](std::uint32_t rank) {
      if (rank != self())
        store<Order::synchronizing>(peers.to[rank].flag(), Flag::of(number_, kind_, number, chunks).word);
    });
  }

  /// Acquires so many chunks of a peer's, and gives its flag's number. A far rank's have come before the launch,
  /// or else the transfer reports that rank.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t wait_for(std::uint32_t rank, std::uint32_t chunks) const {
    const Word* const flag = peers.from[rank].flag();
    const Flag wanted = Flag::of(number_, kind_, 0, chunks);
    Flag seen{};
    step.wait_for([&] { return (seen = {load<Order::synchronizing>(flag)}).has_reached(wanted); },
                  [&](const Collective& call, Word sequence) {
                    const int writer = args.inboxes.place[args.inboxes.is_staged(rank) ? self() : rank];
                    return await_flag(call, sequence, writer, flag, wanted);
                  });
    return seen.number();
  }

  /// For all threads. `send(chunk)` raises the flags. `receive(chunk)` gives how many chunks there are to receive.
  template <class Send, class Receive>
  PEERHEAP_HOST_DEVICE void run(std::uint32_t chunks, Send send, Receive receive) const {
    const std::uint32_t to_send = args.sends ? chunks : 0;
    std::uint32_t to_receive = args.receives ? 1 : 0;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t turn = 0; (turn < to_send || turn <= to_receive) && step.sync(); ++turn) {
      if (turn < to_send) send(turn);
      if (turn == 1 && args.receives) step.check_calls();
      if (turn != 0 && turn <= to_receive) to_receive = receive(turn - 1);
    }
  }

  /// As Step::finish.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool finish() const {
    if (!args.receives) return false;
    if (lane() == 0) store<Order::relaxed>(&args.rounds[step.grid().block], number_ + 1);
    return step.finish();
  }

  Step<G>& step;
  const Args& args;
  Peers& peers;

 private:
  static constexpr std::uint32_t stamped_rounds = 1U << 16;

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t plan_stamp() const {
    return static_cast<std::uint32_t>(64 + (args.collective.call.word[3] % 64)) * stamped_rounds;
  }

  Kind kind_;
  Word number_;
};

}  // namespace peerheap::kernel::experts
