// An all-to-all whose split sizes only the kernel knows.
//
// Block 0 of rank r alone writes three packets to `inbox[parity][r]` of each peer, and all blocks there read them: the
// rows that r has for that peer; r's longest segment, so that all ranks take the same number of rounds; and, where
// the outputs are written directly, the place in r's output for that peer's segment. A rank whose output would
// overflow gives no place and raises no flag, so nothing is written past its end. The rest is as in bulk.hpp.
#pragma once

#include "ops/exchange/bulk.hpp"

namespace peerheap::kernel {

struct ExchangeBySplits {
  struct Args {
    Ends ends;
    const std::int64_t* splits;
    std::int64_t* received_splits;  // or null
    std::size_t row_bytes;
    std::size_t input_rows;
    std::size_t output_rows;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const bool direct = args.ends.output_stride != 0;
    wait_for_stream();
    Step step(group, grid, args.ends.collective);
    Flags flags(step);
    auto& table = group.template shared<Table>();

    announce(step, table, args);
    step.open_buffers();
    const Word longest = listen(step, table, args);
    if (direct) hear_places(step, table);
    if (step.sync()) {
      if (grid.block == 0) report_splits(group, args, [&](int peer) { return table.received[peer]; });
      const Rounds rounds = Rounds::of(longest * args.row_bytes, static_cast<unsigned>(grid.blocks),
                                       step.workspace().staging_slot, direct);
      exchange(step, flags, args.ends, Pattern{table, args.row_bytes, step.comm().rank}, rounds);
    }
    const bool fills =
        step.finish([&](int sender) { return sender == step.comm().rank ? 0 : std::size_t{direct ? 3U : 2U}; });
    if (fills) report_splits(group, args, [](int /*peer*/) { return Word{0}; });
  }

 private:
  enum Packet : std::uint8_t { rows_packet, longest_packet, place_packet };

  /// In rows, for each peer.
  struct Table {
    Word sent[rank_limit];
    Word from[rank_limit];
    Word received[rank_limit];
    Word to[rank_limit];
    Word longest[rank_limit];
    Word there[rank_limit];  // in the peer's output
  };

  struct Pattern {
    const Table& table;
    std::size_t row_bytes;
    int self;

    [[nodiscard]] PEERHEAP_HOST_DEVICE Segment of(int sender, int receiver) const {
      if (sender != self) return {0, table.to[sender] * row_bytes, table.received[sender] * row_bytes};
      return {table.from[receiver] * row_bytes, table.there[receiver] * row_bytes, table.sent[receiver] * row_bytes};
    }
  };

  template <Group G, class Job>
  PEERHEAP_HOST_DEVICE static void one_lane_each(const G& group, int ranks, Job job) {
    PEERHEAP_NO_UNROLL
    for (int peer = group.lane(); peer < ranks; peer += group.size()) job(peer);
  }

  PEERHEAP_HOST_DEVICE static Word sum(const Word* values, int count) {
    Word total = 0;
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < count; ++i) total += values[i];
    return total;
  }

  PEERHEAP_HOST_DEVICE static Word largest(const Word* values, int count) {
    Word most = 0;
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < count; ++i) most = values[i] > most ? values[i] : most;
    return most;
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE static void tell(const Step<G>& step, int peer, Packet packet, Word value) {
    const Handle& comm = step.comm();
    if (!step.ok() || step.grid().block != 0 || peer == comm.rank) return;
    store<Order::relaxed>(comm.at<WordPair>(peer, step.workspace().inbox(step.parity(), comm.rank)) + packet,
                          step.flag().wrap(value));
  }

  /// What the peer has told this rank, which would have told itself `own`.
  template <Group G>
  PEERHEAP_HOST_DEVICE static Word hear(Step<G>& step, int peer, Packet packet, Word own) {
    const Handle& comm = step.comm();
    if (peer == comm.rank) return own;
    const WordPair* slot = comm.here<WordPair>(step.workspace().inbox(step.parity(), peer)) + packet;
    return payload(step.wait_for_packet(peer, slot, step.flag()));
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE static void announce(Step<G>& step, Table& table, const Args& args) {
    const int ranks = step.comm().size;
    one_lane_each(step.group(), ranks, [&](int peer) { table.sent[peer] = static_cast<Word>(args.splits[peer]); });
    step.sync();
    one_lane_each(step.group(), ranks, [&](int peer) {
      // A negative split is the largest of all, and only splits that fit are added up.
      const Word longest = largest(table.sent, ranks);
      const Word wanted = longest > args.input_rows ? longest : sum(table.sent, ranks);
      if (wanted > args.input_rows) step.refuse(device::detail::Reason::bad_splits, wanted, args.input_rows);
      table.from[peer] = sum(table.sent, peer);
      table.longest[peer] = longest;
      tell(step, peer, rows_packet, table.sent[peer]);
      tell(step, peer, longest_packet, longest);
    });
  }

  /// Returns the rows of the longest segment of any rank.
  template <Group G>
  PEERHEAP_HOST_DEVICE static Word listen(Step<G>& step, Table& table, const Args& args) {
    const int ranks = step.comm().size;
    one_lane_each(step.group(), ranks, [&](int peer) {
      table.received[peer] = hear(step, peer, rows_packet, table.sent[peer]);
      table.longest[peer] = hear(step, peer, longest_packet, table.longest[peer]);
    });
    step.sync();
    one_lane_each(step.group(), ranks, [&](int peer) {
      const Word coming = sum(table.received, ranks);
      if (coming > args.output_rows) step.refuse(device::detail::Reason::overflow, coming, args.output_rows);
      table.there[peer] = table.to[peer] = sum(table.received, peer);
      if (args.ends.output_stride != 0) tell(step, peer, place_packet, table.to[peer]);
    });
    return largest(table.longest, ranks);
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE static void hear_places(Step<G>& step, Table& table) {
    one_lane_each(step.group(), step.comm().size,
                  [&](int peer) { table.there[peer] = hear(step, peer, place_packet, table.to[peer]); });
  }

  template <Group G, class Rows>
  PEERHEAP_HOST_DEVICE static void report_splits(const G& group, const Args& args, Rows rows) {
    if (args.received_splits == nullptr) return;
    one_lane_each(group, args.ends.collective.workspace.comm.size,
                  [&](int peer) { args.received_splits[peer] = static_cast<std::int64_t>(rows(peer)); });
  }
};

}  // namespace peerheap::kernel
