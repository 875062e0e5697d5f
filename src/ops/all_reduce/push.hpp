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
    const Workspace& workspace = args.collective.workspace;
    const Handle& comm = workspace.comm;
    const Part part = args.part(grid);
    const std::uint32_t first = static_cast<std::uint32_t>(group.lane()) * width;
    const std::uint32_t stride = static_cast<std::uint32_t>(group.size()) * width;
    const auto read = [&](std::uint32_t at) { return Payload::read(args.input + part.begin + at, part.bytes - at); };

    const std::uint32_t received = args.receives ? part.bytes : 0;

    wait_for_stream(args.input + part.begin + first, part.bytes, received, comm.counters, workspace.progress);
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
      send_to_all<R>(comm, args.receivers, slot(comm.rank, at), packet(at));

    step.post_call();
    if (grid.block == 0)
      step.check_calls([&](int peer) { prefetch(comm.here<WordPair>(slot(peer, 0)), 2 * part.bytes); });
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; at < received; at += stride) {
      Accumulator<R, width> total(args.arithmetic);
      if (!receive_sum(step, slot(0, at), packet(at), total)) break;
      if (at == 0) admit_next_kernel();
      total.result(comm.size).write(args.collective.output + part.begin + at, part.bytes - at);
    }
    step.finish([&](int sender) { return args.receives && sender != comm.rank ? args.packets_in_piece(grid) : 0; });
  }
};

}  // namespace peerheap::kernel
