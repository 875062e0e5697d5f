// All-reduce for small messages: every rank pushes its input to every peer as packets, and reduces what arrives.
// One hop and no fence; a rank sends 2 (W - 1) times the message.
//
// Rank r alone writes `inbox[parity][r]` of each peer. Nothing is released or acquired, since each word carries its own
// flag. step.hpp says why the inbox can be reused. One thread reads and later writes each element, so it works in
// place.
#pragma once

#include "protocol/accumulator.hpp"
#include "protocol/all_reduce_args.hpp"
#include "protocol/packet.hpp"

namespace peerheap::protocol {

template <class R>
struct AllReducePush {
  using Args = AllReduceArgs;
  static constexpr std::uint32_t width = packet_payload;
  using Payload = Chunk<width>;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const Handle& comm = workspace.comm;
    const Part part = args.part(grid);
    const std::uint32_t first = static_cast<std::uint32_t>(group.lane()) * width;
    const std::uint32_t stride = static_cast<std::uint32_t>(group.size()) * width;
    const auto read = [&](std::uint32_t at) { return Payload::read(args.input + part.begin + at, part.bytes - at); };

    wait_for_stream(args.input + part.begin + first, part.bytes, comm.counters, workspace.progress);
    // Loaded before the step's number is, so that the two latencies overlap.
    const Payload head = first < part.bytes ? read(first) : Payload{};
    Step step(group, grid, args.collective);
    const auto packet = [&](std::uint32_t at) {
      return step.flag().wrap(same_bits<Word>(at == first ? head : read(at)));
    };
    const auto slot = [&](int sender, std::uint32_t at) {
      return workspace.inbox(step.parity(), sender) + (2 * (args.offset_in_slot(grid) + at));
    };

    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; step.ok() && at < part.bytes; at += stride)
      send(comm, slot(comm.rank, at), packet(at));

    step.post_call();
    if (grid.block == 0)
      step.check_calls([&](int peer) { prefetch(comm.here<WordPair>(slot(peer, 0)), 2 * part.bytes); });
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; at < part.bytes; at += stride) {
      Accumulator<R, width> total(args.op);
      if (!receive(step, workspace, slot(0, at), packet(at), total)) break;
      if (at == 0) admit_next_kernel();
      total.result(comm.size).write(args.collective.output + part.begin + at, part.bytes - at);
    }
    step.finish([&] {
      const std::size_t piece = std::size_t{args.share} * static_cast<unsigned>(grid.blocks);
      const std::size_t message = (std::size_t{args.share} * args.whole_shares) + args.last_share;
      return (share_of(message, piece, grid.piece).bytes + width - 1) / width;
    });
  }

 private:
  static constexpr int batch = R::batch;

  PEERHEAP_HOST_DEVICE static bool is_peer(const Handle& comm, int rank) {
    return rank < comm.size && rank != comm.rank;
  }

  PEERHEAP_HOST_DEVICE static void send(const Handle& comm, std::uint32_t slot, WordPair packet) {
    PEERHEAP_NO_UNROLL
    for (int first = 0; first < (R::many ? comm.size : 1); first += batch) {
      PEERHEAP_UNROLL
      for (int k = 0; k < batch; ++k) {
        if (is_peer(comm, first + k)) store<Order::relaxed>(comm.at<WordPair>(first + k, slot), packet);
      }
    }
  }

  /// Polls a batch of packets at once, so that waiting for them takes one round trip and not one each.
  template <Group G>
  PEERHEAP_HOST_DEVICE static bool receive(Step<G>& step, const Workspace& workspace, std::uint32_t first_slot,
                                           WordPair mine, Accumulator<R, width>& total) {
    const Handle& comm = workspace.comm;
    PEERHEAP_NO_UNROLL
    for (int first = 0; first < (R::many ? comm.size : 1); first += batch) {
      WordPair packets[batch];
      PEERHEAP_UNROLL
      for (WordPair& packet : packets) packet = mine;
      const auto arrived = [&] {
        PEERHEAP_UNROLL
        for (int k = 0; k < batch; ++k) {
          const std::uint32_t slot = first_slot + (static_cast<unsigned>(first + k) * workspace.inbox_slot);
          if (is_peer(comm, first + k)) packets[k] = load<Order::relaxed>(comm.here<WordPair>(slot));
        }
        std::uint32_t lack = 0;
        PEERHEAP_UNROLL
        for (const WordPair& packet : packets) lack |= step.flag().lack(packet);
        return lack == 0;
      };
      const auto awaited = [&] {
        int peer = 0;
        PEERHEAP_UNROLL
        for (int k = batch - 1; k >= 0; --k) peer = step.flag().lack(packets[k]) != 0 ? first + k : peer;
        return peer;
      };
      if (!step.wait_for(arrived, awaited)) return false;
      PEERHEAP_UNROLL
      for (int k = 0; k < batch; ++k) {
        if (k == 0 || first + k < comm.size) total.take(first + k, same_bits<Payload>(payload(packets[k])));
      }
    }
    return true;
  }
};

}  // namespace peerheap::protocol
