// All-reduce in which a rank writes only to the next, for links that slow down when all write to all. It sends
// 2 (W - 1) / W times the message, in 2 (W - 1) hops. kernel/pipeline.hpp has the protocol.
//
// Slice k starts at rank k + 1, and each rank adds its input and passes the sum on. It is complete at rank k, from
// where it goes round again to be copied out. So all ranks get the same bits, but not those of a sum in rank order, and
// 16-bit floats are rounded at each hop. A block reads an element W turns before it writes it, so it works in place.
#pragma once

#include "kernel/pipeline.hpp"
#include "kernel/reduce.hpp"

namespace peerheap::kernel {

struct RingArgs {
  Collective collective;
  const std::byte* input;
  std::size_t bytes;
  std::size_t slice;  // the last ones may be short or empty
  Pipeline pipeline;
  Arithmetic arithmetic;
  bool receives;  // false in a `reduce` to another rank
};

/// For two ranks or more.
template <class R>
struct AllReduceRing {
  using Args = RingArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const Pipeline& pipeline = args.pipeline;
    const int self = workspace.comm.rank;
    const int ranks = workspace.comm.size;
    const int hops = 2 * (ranks - 1);
    Workspace pair{};  // the Reducer's two ranks: what has come, and then this one
    pair.comm.rank = 1;
    pair.comm.size = 2;

    wait_for_stream();
    Step step(group, grid, args.collective);
    Flags<G, RingNeighbours> flags(step);
    const auto part_of = [&](int stage, std::uint32_t chunk) {
      const Range slice = share_of(args.bytes, args.slice, static_cast<unsigned>((self + hops + 1 - stage) % ranks));
      const Range part = pipeline.part(grid, chunk, slice.bytes);
      return Range{slice.begin + part.begin, part.bytes};
    };
    const auto start = [&](std::uint32_t chunk) {
      const Range part = part_of(0, chunk);
      copy<Streaming::source>(lanes_of(group), pipeline.cell(step, chunk, workspace.other(0), self),
                              args.input + part.begin, part.bytes);
    };
    const auto pass_on = [&](Lanes lanes, int stage, std::uint32_t chunk) {
      const Range part = part_of(stage, chunk);
      const std::byte* arrived = pipeline.cell(step, chunk, self, workspace.other(ranks - 2), stage - 1);
      std::byte* onward = pipeline.cell(step, chunk, workspace.other(0), self, stage);
      std::byte* output = args.receives ? args.collective.output + part.begin : nullptr;
      if (stage >= ranks) {
        if (stage != hops) copy(lanes, onward, arrived, part.bytes);
        if (args.receives) copy<Streaming::destination>(lanes, output, arrived, part.bytes);
        return;
      }
      const bool completes = stage == ranks - 1;
      const bool keeps = completes && args.receives;
      const Reducer<R> reducer{.workspace = pair,
                               .arithmetic = args.arithmetic,
                               .sources = {arrived, 0, args.input + part.begin},
                               .destinations = {onward, 0, keeps ? output : onward},
                               .copies = keeps ? 1 : 0,
                               .divisor = completes ? ranks : 1};
      reducer.run(lanes, static_cast<std::uint32_t>(part.bytes));
    };

    step.post_call();
    pipeline.run(step, flags, hops + 1, start, [&](std::uint32_t turn) {
      const Assignment mine = Assignment::of(lanes_of(group), hops);
      PEERHEAP_NO_UNROLL
      for (int stage = mine.first + 1; stage <= hops; stage += mine.step) {
        if (pipeline.is_busy(turn, stage)) pass_on(mine.lanes, stage, turn - static_cast<unsigned>(stage));
      }
    });
    step.finish();
  }
};

}  // namespace peerheap::kernel
