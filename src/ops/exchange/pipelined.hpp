// Exchanges of long segments on any memory, with no remote read. kernel/pipeline.hpp has the protocol.
#pragma once

#include "kernel/pipeline.hpp"
#include "kernel/spread.hpp"
#include "ops/exchange/pattern.hpp"

namespace peerheap::kernel {

/// Stage 0 sends each segment to its receiver, and stage 1 copies out what has come. A rank sends each segment once.
template <class Pattern>
struct PipelinedExchange {
  struct Args {
    Ends ends;
    Pipeline pipeline;
    Pattern pattern;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.ends.collective.workspace;
    const Pipeline& pipeline = args.pipeline;
    const int self = workspace.comm.rank;
    std::byte* const output = args.ends.collective.output;

    wait_for_stream();
    Step step(group, grid, args.ends.collective);
    Flags flags(step);
    const auto send = [&](std::uint32_t chunk) {
      for_each_rank(group, workspace, workspace.comm.size, [&](Lanes lanes, int rank) {
        const Segment segment = args.pattern.of(self, rank);
        const Range part = pipeline.part(grid, chunk, segment.bytes);
        const std::byte* from = args.ends.input + segment.from + part.begin;
        std::byte* to = rank == self ? output + segment.to + part.begin : pipeline.cell(step, chunk, rank, self);
        if (to != from) copy<Streaming::source>(lanes, to, from, part.bytes);
      });
    };

    step.post_call();
    pipeline.run(step, flags, 2, send, [&](std::uint32_t turn) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        const Segment segment = args.pattern.of(peer, self);
        const Range part = pipeline.part(grid, turn - 1, segment.bytes);
        copy<Streaming::destination>(lanes, output + segment.to + part.begin, pipeline.cell(step, turn - 1, self, peer),
                                     part.bytes);
      });
    });
    step.finish();
  }
};

/// In stage 0 the root sends each other rank a slice, in stage 1 that rank passes it on to the rest, and in stage 2
/// they copy it out. No rank sends or receives more than the message, however many there are.
struct PipelinedBroadcast {
  struct Args {
    Collective collective;
    const std::byte* source;  // the root's
    std::size_t bytes;
    std::size_t slice;  // the last ones may be short or empty
    Pipeline pipeline;
    int root;
  };

  PEERHEAP_HOST_DEVICE static int stages(int ranks) { return ranks > 2 ? 3 : 2; }

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const Pipeline& pipeline = args.pipeline;
    const int self = workspace.comm.rank;
    std::byte* const data = args.collective.output;

    wait_for_stream();
    Step step(group, grid, args.collective);
    Flags flags(step);
    const auto part_of = [&](int rank, std::uint32_t chunk) {
      const Range slice = share_of(args.bytes, args.slice, static_cast<unsigned>(rank > args.root ? rank - 1 : rank));
      const Range part = pipeline.part(grid, chunk, slice.bytes);
      return Range{slice.begin + part.begin, part.bytes};
    };
    const auto scatter = [&](std::uint32_t chunk) {
      if (self != args.root) return;
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        const Range part = part_of(peer, chunk);
        std::byte* const cell = pipeline.cell(step, chunk, peer, self);
        spread(lanes, args.source + part.begin, part.bytes, args.source != data ? 2 : 1,
               [&](int i) { return i == 0 ? cell : data + part.begin; });
      });
    };
    // This rank's own copy takes the root's place.
    const auto pass_on = [&](std::uint32_t chunk) {
      const Range part = part_of(self, chunk);
      spread(lanes_of(group), pipeline.cell(step, chunk, self, args.root), part.bytes, workspace.comm.size - 1,
             [&](int i) {
               const int peer = workspace.other(i);
               return peer == args.root ? data + part.begin : pipeline.cell(step, chunk, peer, self, 1);
             });
    };
    const auto gather = [&](std::uint32_t chunk) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        if (peer == args.root) return;
        const Range part = part_of(peer, chunk);
        copy<Streaming::destination>(lanes, data + part.begin, pipeline.cell(step, chunk, self, peer, 1), part.bytes);
      });
    };

    step.post_call();
    step.sync();  // whole warps must enter `spread`
    pipeline.run(step, flags, stages(workspace.comm.size), scatter, [&](std::uint32_t turn) {
      if (self == args.root) return;
      if (pipeline.is_busy(turn, 1)) pass_on(turn - 1);
      if (pipeline.is_busy(turn, 2)) gather(turn - 2);
    });
    step.finish();
  }
};

}  // namespace peerheap::kernel
