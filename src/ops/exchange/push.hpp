// An exchange of short segments, as packets. One hop and no fence; a rank sends twice its segments.
//
// Rank r alone writes `inbox[parity][r]` of each peer. Nothing is released or acquired, since each word carries its own
// flag. step.hpp says why the inbox can be reused. Each rank, this one too, has a subgroup of the grid's threads.
#pragma once

#include "kernel/float16.hpp"
#include "kernel/step.hpp"
#include "kernel/subgroups.hpp"
#include "ops/exchange/pattern.hpp"

namespace peerheap::kernel {

template <class Pattern>
struct ExchangePush {
  struct Args {
    Ends ends;
    std::uint32_t piece_bytes;  // of each segment
    Pattern pattern;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.ends.collective.workspace;
    const Handle& comm = workspace.comm;
    const Lanes all = data_lanes(group, grid);
    const Assignment mine = Assignment::of(all, comm.size);
    const int first_job = all.lane < 0 ? comm.size : mine.first;
    const Walk walk{static_cast<std::uint32_t>(mine.lanes.lane) * width,
                    static_cast<std::uint32_t>(mine.lanes.size) * width};
    const auto way_of = [&](int job) { return job < comm.size ? Way::to(workspace.other(job), grid, args) : Way{}; };
    const Way first_way = way_of(first_job);

    Lot lot{};
    auto step = Step<G>::after_stream(
        group, grid, args.ends.collective, [&] { lot = walk.read(first_way, walk.first); }, first_way.source,
        first_way.destination, first_way.sent, first_way.received, walk.first, walk.step);

    Way way = first_way;
    PEERHEAP_NO_UNROLL
    for (int job = first_job; step.ok() && job < comm.size;) {
      walk.send(step, way, lot);
      job += mine.step;
      if (job >= comm.size) break;
      way = way_of(job);
      lot = walk.read(way, walk.first);
    }
    step.post_call();
    step.check_calls();
    step.admit_next_kernel_early();

    way = first_way;
    PEERHEAP_NO_UNROLL
    for (int job = first_job; job < comm.size;) {
      if (way.peer != comm.rank) walk.receive(step, way);
      job += mine.step;
      if (job < comm.size) way = way_of(job);
    }
    step.finish(
        [&](int sender) { return sender == comm.rank ? 0 : packets_for(Way::to(sender, grid, args).received); });
  }

 private:
  static constexpr std::uint32_t width = packet_payload;
  static constexpr std::uint32_t in_flight = 4;
  using Payload = Chunk<width>;

  struct Lot {
    Payload payloads[in_flight];
  };

  /// This piece of the two segments between this rank and a peer.
  struct Way {
    const std::byte* source = nullptr;
    std::byte* destination = nullptr;
    std::uint32_t sent = 0;
    std::uint32_t received = 0;
    int peer = 0;

    PEERHEAP_HOST_DEVICE static Way to(int peer, Grid grid, const Args& args) {
      const int self = args.ends.collective.workspace.comm.rank;
      const Segment out = args.pattern.of(self, peer);
      const Segment in = args.pattern.of(peer, self);
      const Range sent = share_of(out.bytes, args.piece_bytes, grid.piece);
      const Range received = share_of(in.bytes, args.piece_bytes, grid.piece);
      Way way{args.ends.input + out.from + sent.begin, args.ends.collective.output + in.to + received.begin,
              static_cast<std::uint32_t>(sent.bytes), static_cast<std::uint32_t>(received.bytes), peer};
      if (peer == self && way.source == way.destination) way.sent = 0;
      return way;
    }
  };

  /// One thread's places in a segment.
  struct Walk {
    std::uint32_t first;
    std::uint32_t step;

    [[nodiscard]] PEERHEAP_HOST_DEVICE Lot read(const Way& way, std::uint32_t start) const {
      Lot lot{};
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0, at = start; k < in_flight; ++k, at += step) {
        if (at >= way.sent) break;
        lot.payloads[k] = Payload::read(way.source + at, way.sent - at);
      }
      return lot;
    }

    template <Group G>
    PEERHEAP_HOST_DEVICE void send(const Step<G>& current, const Way& way, Lot lot) const {
      const Handle& comm = current.comm();
      auto* slot = comm.at<WordPair>(way.peer, current.workspace().inbox(current.parity(), comm.rank));
      PEERHEAP_NO_UNROLL
      for (std::uint32_t start = first; start < way.sent; lot = read(way, start += in_flight * step)) {
        PEERHEAP_UNROLL
        for (std::uint32_t k = 0, at = start; k < in_flight; ++k, at += step) {
          if (at >= way.sent) break;
          way.peer == comm.rank
              ? lot.payloads[k].write(way.destination + at, way.sent - at)
              : store<Order::relaxed>(slot + (at / width), current.flag().wrap(same_bits<Word>(lot.payloads[k])));
        }
      }
    }

    template <Group G>
    PEERHEAP_HOST_DEVICE void receive(Step<G>& current, const Way& way) const {
      const Handle& comm = current.comm();
      const auto* slot = comm.here<WordPair>(current.workspace().inbox(current.parity(), way.peer));
      PEERHEAP_NO_UNROLL
      for (std::uint32_t start = first; start < way.received; start += in_flight * step) {
        WordPair packets[in_flight];
        PEERHEAP_UNROLL
        for (WordPair& packet : packets) packet = current.flag().wrap(0);
        const auto arrived = [&] {
          PEERHEAP_UNROLL
          for (std::uint32_t k = 0, at = start; k < in_flight; ++k, at += step) {
            if (at < way.received) packets[k] = load<Order::relaxed>(slot + (at / width));
          }
          std::uint32_t lack = 0;
          PEERHEAP_UNROLL
          for (const WordPair& packet : packets) lack |= current.flag().lack(packet);
          return lack == 0;
        };
        if (!current.wait_in_line(arrived, [&] { return way.peer; })) return;
        PEERHEAP_UNROLL
        for (std::uint32_t k = 0, at = start; k < in_flight; ++k, at += step) {
          if (at >= way.received) break;
          same_bits<Payload>(payload(packets[k])).write(way.destination + at, way.received - at);
        }
      }
    }
  };
};

}  // namespace peerheap::kernel
