// Reduce-scatter, all-reduce and reduce for large messages on any memory, with no remote read. Stage 0 sends each shard
// to its owner, stage 1 reduces this rank's and sends the result on, and stage 2 copies out the peers' results.
// A rank sends W - 1 shards, and as many again in an all-reduce. kernel/pipeline.hpp has the protocol.
//
// One block reads an element and later writes it, with a barrier between, so it works in place.
#pragma once

#include "kernel/pipeline.hpp"
#include "kernel/reduce.hpp"
#include "kernel/shards.hpp"

namespace peerheap::kernel {

struct PipelinedReduceArgs {
  /// Who gets the reduction of a shard.
  enum class Receivers : std::uint8_t { owner, all, root };

  Collective collective;
  const std::byte* input;
  Pipeline pipeline;
  Arithmetic arithmetic;
  Receivers receivers;
  int root;
  Shards shards;
  Range window{0, ~std::size_t{0}};  // the bytes of each shard that this launch reduces

  [[nodiscard]] PEERHEAP_HOST_DEVICE Range part(Grid grid, std::uint32_t chunk, int rank) const {
    const std::size_t rest = shards.bytes(rank) > window.begin ? shards.bytes(rank) - window.begin : 0;
    const Range within = pipeline.part(grid, chunk, rest < window.bytes ? rest : window.bytes);
    return {window.begin + within.begin, within.bytes};
  }
};

template <class R>
struct PipelinedReduce {
  using Args = PipelinedReduceArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    using enum Args::Receivers;
    const Workspace& workspace = args.collective.workspace;
    const Pipeline& pipeline = args.pipeline;
    const int self = workspace.comm.rank;
    const bool gathers = args.receivers == all || (args.receivers == root && args.root == self);

    wait_for_stream();
    Step step(group, grid, args.collective);
    Flags flags(step);
    const auto send = [&](std::uint32_t chunk) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        const Range part = args.part(grid, chunk, peer);
        copy<Streaming::source>(lanes, pipeline.cell(step, chunk, peer, self),
                                args.input + args.shards.start[peer] + part.begin, part.bytes);
      });
    };
    const auto reduce = [&](std::uint32_t chunk) {
      const Range part = args.part(grid, chunk, self);
      const std::size_t at = args.shards.start[self] + part.begin;
      std::byte* result = args.receivers == root && !gathers ? pipeline.cell(step, chunk, args.root, self, 1)
                                                             : args.collective.output + (gathers ? at : part.begin);
      const Reducer<R, Sources::streaming> reducer{
          .workspace = workspace,
          .arithmetic = args.arithmetic,
          .sources = {pipeline.cell(step, chunk, self, 0), workspace.staging_slot, args.input + at},
          .destinations = {pipeline.cell(step, chunk, 0, self, 1), workspace.comm.stride, result},
          .copies = args.receivers == all ? workspace.comm.size - 1 : 0};
      reducer.run(lanes_of(group), static_cast<std::uint32_t>(part.bytes));
    };
    const auto gather = [&](std::uint32_t chunk) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        const Range part = args.part(grid, chunk, peer);
        copy<Streaming::destination>(lanes, args.collective.output + args.shards.start[peer] + part.begin,
                                     pipeline.cell(step, chunk, self, peer, 1), part.bytes);
      });
    };

    step.post_call();
    pipeline.run(step, flags, args.receivers == owner ? 2 : 3, send, [&](std::uint32_t turn) {
      if (pipeline.is_busy(turn, 1)) reduce(turn - 1);
      if (pipeline.is_busy(turn, 2) && gathers) gather(turn - 2);
    });
    step.finish();
  }
};

}  // namespace peerheap::kernel
