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
  using Payload = Chunk<packet_payload>;

  /// A GPU block has one more warp than the data needs, which is left to exchange the calls.
  static constexpr int max_threads = block_threads + warp_size;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const Range part = args.part(grid);
    const std::byte* input = args.input + part.begin;
    const int workers = group.size() > warp_size ? group.size() - warp_size : group.size();
    const auto first = static_cast<std::uint32_t>(group.lane() * packet_payload);
    const auto stride = static_cast<std::uint32_t>(workers * packet_payload);
    const auto end = static_cast<std::uint32_t>(group.lane() < workers ? part.bytes : 0);
    const std::size_t first_packet = args.offset_in_slot(grid) / packet_payload;

    // Loaded before the step's number is, so that the two latencies overlap.
    const Payload head = first < end ? Payload::read(input + first, end - first) : Payload{};
    const auto mine = [&](std::uint32_t at) { return at == first ? head : Payload::read(input + at, end - at); };

    Step step(group, grid, args.collective);
    step.post_call();
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; step.ok() && at < end; at += stride) {
      const WordPair packet = step.flag().wrap(same_bits<Word>(mine(at)));
      const std::size_t index = first_packet + (at / packet_payload);
      PEERHEAP_NO_UNROLL
      for (int i = 0; i < workspace.comm.size - 1; ++i) {
        store<Order::relaxed>(workspace.inbox(workspace.other(i), step.parity(), workspace.comm.rank) + index, packet);
      }
    }

    if (grid.block == 0) step.check_calls();
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; step.ok() && at < end; at += stride) {
      const Payload total = receive(step, args, first_packet + (at / packet_payload), mine(at));
      if (step.ok()) total.write(args.collective.output + part.begin + at, end - at);
    }
    admit_next_kernel();

    const std::size_t piece_bytes = std::size_t{args.share} * static_cast<unsigned>(grid.blocks);
    step.finish((share_of(args.bytes, piece_bytes, grid.piece).bytes + packet_payload - 1) / packet_payload);
  }

 private:
  /// Polls several peers' packets at once, so that waiting for them takes one round trip and not one each.
  template <Group G>
  PEERHEAP_HOST_DEVICE static Payload receive(Step<G>& step, const Args& args, std::size_t index, Payload mine) {
    constexpr int batch = 8;
    const Workspace& workspace = args.collective.workspace;
    const Handle& comm = workspace.comm;
    Accumulator<R, packet_payload> total(args.op);
    PEERHEAP_NO_UNROLL
    for (int first = 0; first < comm.size; first += batch) {
      WordPair packets[batch]{};
      const auto is_peer = [&](int rank) { return rank < comm.size && rank != comm.rank; };
      const bool arrived = step.wait_for([&] {
        PEERHEAP_UNROLL
        for (int k = 0; k < batch; ++k) {
          if (is_peer(first + k)) {
            packets[k] = load<Order::relaxed>(workspace.inbox(comm.rank, step.parity(), first + k) + index);
          }
        }
        int missing = nobody;
        PEERHEAP_UNROLL
        for (int k = batch - 1; k >= 0; --k) {
          if (is_peer(first + k) && !step.flag().is_on(packets[k])) missing = first + k;
        }
        return missing;
      });
      if (!arrived) break;
      PEERHEAP_UNROLL
      for (int k = 0; k < batch; ++k) {
        if (first + k >= comm.size) break;
        total.take(first + k, first + k == comm.rank ? mine : same_bits<Payload>(payload(packets[k])));
      }
    }
    return total.result(comm.size);
  }
};

}  // namespace peerheap::protocol
