// All-reduce for small messages: every rank pushes its input to every peer as packets, and reduces what arrives.
// One hop and no fence; a rank sends 2 (W - 1) times the message.
//
// Rank r alone writes `inbox[parity][r]` of each peer. Nothing is released or acquired, since each word carries its own
// flag. step.hpp says why the inbox can be reused. One thread reads and later writes each element, so it works in
// place.
#pragma once

#include "kernel/packet_sum.hpp"
#include "kernel/reduce_args.hpp"

namespace peerheap::kernel {

template <class R>
struct AllReducePush {
  using Args = AllReduceArgs;
  static constexpr std::uint32_t width = packet_payload;
  using Payload = Chunk<width>;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Handle& comm = args.collective.workspace.comm;
    const Part part = args.part(grid);
    const std::uint32_t first = static_cast<std::uint32_t>(group.lane()) * width;
    const std::uint32_t stride = static_cast<std::uint32_t>(group.size()) * width;
    const std::byte* const input = args.input + part.begin;
    const auto read = [&](std::uint32_t at) { return Payload::read(input + at, part.bytes - at); };
    const PacketSum<R> sum(args.collective.workspace, args.offset_in_slot(grid));

    std::byte* const output = args.collective.output + part.begin;

    Payload head{};
    const auto read_head = [&] {
      if (first < part.bytes) head = read(first);
    };
    auto step = Step<G>::after_stream(group, grid, args.collective, read_head, input + first, part.bytes, output,
                                      args.receivers);
    const auto for_each_packet = [&](auto job) {
      Payload mine = head;
      PEERHEAP_NO_UNROLL
      for (std::uint32_t at = first; job(at, mine) && (at += stride) < part.bytes;) mine = read(at);
    };

    if (first < part.bytes && step.ok())
      for_each_packet([&](std::uint32_t at, Payload mine) { return sum.send(step, args.receivers, at, mine), true; });
    step.post_call();
    step.check_calls([&](int peer) { sum.prefetch(step, peer, part.bytes); });
    if (first < part.bytes && args.receives) {
      for_each_packet([&](std::uint32_t at, Payload mine) {
        Accumulator<R, width> total(args.arithmetic);
        if (!sum.receive(step, at, mine, total)) return false;
        total.result(comm.size).write(output + at, part.bytes - at);
        return true;
      });
    }
    step.finish([&](int sender) { return args.receives && sender != comm.rank ? args.packets_in_piece(grid) : 0; });
  }
};

}  // namespace peerheap::kernel
