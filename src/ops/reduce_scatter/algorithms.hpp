// Each rank gets the reduction of its own shard of all inputs.
#pragma once

#include "kernel/packet_sum.hpp"
#include "kernel/reduce.hpp"
#include "kernel/reduce_args.hpp"
#include "kernel/rounds.hpp"
#include "kernel/shards.hpp"

namespace peerheap::kernel {

/// For short, equal shards, which go to their owners as packets. One hop and no fence; a rank sends 2 (W - 1) shards.
/// The protocol is that of ops/all_reduce/push.hpp. The message of `Args` is one shard, and `input_stride` is its size.
template <class R>
struct ReduceScatterPush {
  using Args = AllReduceArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const Handle& comm = workspace.comm;
    const Part part = args.part(grid);
    const std::uint32_t first = static_cast<std::uint32_t>(group.lane()) * width;
    const std::uint32_t stride = static_cast<std::uint32_t>(group.size()) * width;
    const Input input{args.input + part.begin, args.input_stride, part.bytes, comm.size};
    const PacketSum<R> sum(workspace, args.offset_in_slot(grid));

    Lot lot{};
    Payload head{};
    const auto read_heads = [&] {
      lot = input.read_batch(0, first);
      if (first < part.bytes) head = input.read(comm.rank, first);
    };
    auto step = Step<G>::after_stream(group, grid, args.collective, read_heads, input.first + first, part.bytes);

    int owner = 0;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; step.ok() && at < part.bytes; lot = input.read_batch(owner, at)) {
      sum.send_each(step, args.receivers, owner, at, [&](int k) { return lot.payloads[k]; });
      owner = R::many && owner + R::batch < comm.size ? owner + R::batch : 0;
      if (owner == 0) at += stride;
    }

    step.post_call();
    step.check_calls();
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; at < part.bytes; at += stride) {
      Accumulator<R, width> total(args.arithmetic);
      if (!sum.receive(step, at, at == first ? head : input.read(comm.rank, at), total)) break;
      total.result(comm.size).write(args.collective.output + part.begin + at, part.bytes - at);
    }
    step.finish([&](int sender) { return sender != comm.rank ? args.packets_in_piece(grid) : 0; });
  }

 private:
  static constexpr std::uint32_t width = packet_payload;
  using Payload = Chunk<width>;

  struct Lot {
    Payload payloads[R::batch];
  };

  /// This block's part of every shard.
  struct Input {
    const std::byte* first;
    std::size_t stride;
    std::uint32_t bytes;
    int ranks;

    [[nodiscard]] PEERHEAP_HOST_DEVICE Payload read(int owner, std::uint32_t at) const {
      return Payload::read(first + (static_cast<unsigned>(owner) * stride) + at, bytes - at);
    }

    [[nodiscard]] PEERHEAP_HOST_DEVICE Lot read_batch(int first_owner, std::uint32_t at) const {
      Lot lot{};
      if (at >= bytes) return lot;
      // One test for all, since a branch between two loads makes the second wait for the first.
      if (bytes - at >= width && Payload::is_aligned(first) && stride % width == 0) {
        PEERHEAP_UNROLL
        for (int k = 0; k < R::batch; ++k) {
          const std::byte* from = first + (static_cast<unsigned>(first_owner + k) * stride) + at;
          if (first_owner + k < ranks) lot.payloads[k] = Payload::read(from);
        }
      } else {
        PEERHEAP_UNROLL
        for (int k = 0; k < R::batch; ++k) {
          if (first_owner + k < ranks) lot.payloads[k] = read(first_owner + k, at);
        }
      }
      return lot;
    }
  };
};

struct ReduceScatterArgs {
  Collective collective;
  const std::byte* input;
  std::size_t input_stride;  // between the ranks' copies, where peers read them directly
  Rounds rounds;
  Arithmetic arithmetic;
  Shards shards;
};

/// For any shards: read straight from the peers' inputs if those are symmetric, and else sent through the owners'
/// staging areas. A rank's link carries W - 1 shards each way. rounds.hpp has the protocol.
template <class R>
struct ReduceScatter {
  using Args = ReduceScatterArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const Rounds& rounds = args.rounds;
    const int self = workspace.comm.rank;

    wait_for_stream();
    Step step(group, grid, args.collective);
    Flags flags(step);
    const auto send = [&](std::uint32_t round) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        const Range part = rounds.part(grid, round, args.shards.bytes(peer));
        copy<Streaming::source>(lanes, rounds.slot(step, round, peer, self),
                                args.input + args.shards.start[peer] + part.begin, part.bytes);
      });
    };
    const auto reduce = [&](std::uint32_t round) {
      const Range part = rounds.part(grid, round, args.shards.bytes(self));
      const std::byte* own = args.input + args.shards.start[self] + part.begin;
      const PerRank<const std::byte> in_place{own - (static_cast<unsigned>(self) * args.input_stride),
                                              args.input_stride, own};
      const PerRank<const std::byte> staged{rounds.slot(step, round, self, 0), workspace.staging_slot, own};
      Reducer<R, Sources::streaming>{workspace,
                                     args.arithmetic,
                                     rounds.direct ? in_place : staged,
                                     {nullptr, 0, args.collective.output + part.begin},
                                     0}
          .run(lanes_of(group), static_cast<std::uint32_t>(part.bytes));
    };

    if (rounds.direct) {
      if (step.open_buffers()) {
        admit_next_kernel();
        PEERHEAP_NO_UNROLL
        for (std::uint32_t round = 0; round < rounds.count; ++round) reduce(round);
      }
      flags.close_buffers();
    } else {
      step.post_call();
      rounds.run(step, flags, send, reduce);
    }
    step.finish();
  }
};

}  // namespace peerheap::kernel
