// An exchange of long segments: straight into the peers' outputs if those are symmetric, and else through their staging
// areas. A rank sends each of its segments once. rounds.hpp has the protocol.
#pragma once

#include "kernel/rounds.hpp"
#include "kernel/subgroups.hpp"
#include "ops/exchange/pattern.hpp"

namespace peerheap::kernel {

/// The step's call has been posted, as `Rounds::run` says.
template <Group G, class Pattern>
PEERHEAP_HOST_DEVICE void exchange(Step<G>& step, Flags<G>& flags, const Ends& ends, const Pattern& pattern,
                                   const Rounds& rounds) {
  const Workspace& workspace = step.workspace();
  const int self = workspace.comm.rank;
  std::byte* const output = ends.collective.output;

  const auto offer = [&](std::uint32_t round) {
    for_each_rank(step.group(), workspace, workspace.comm.size, [&](Lanes lanes, int peer) {
      const Segment segment = pattern.of(self, peer);
      const Range part = rounds.part(step.grid(), round, segment.bytes);
      const std::byte* from = ends.input + segment.from + part.begin;
      std::byte* to = rounds.direct || peer == self ? ends.output_of(peer) + segment.to + part.begin
                                                    : rounds.slot(step, round, peer, self);
      if (to != from) copy<Streaming::source>(lanes, to, from, part.bytes);
    });
  };
  const auto take = [&](std::uint32_t round) {
    for_each_other(step.group(), workspace, [&](Lanes lanes, int peer) {
      const Segment segment = pattern.of(peer, self);
      const Range part = rounds.part(step.grid(), round, segment.bytes);
      copy<Streaming::destination>(lanes, output + segment.to + part.begin, rounds.slot(step, round, self, peer),
                                   part.bytes);
    });
  };
  rounds.run(step, flags, offer, take);
}

struct Exchange {
  struct Args {
    Ends ends;
    Rounds rounds;
    EvenPattern pattern;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    Step step(group, grid, args.ends.collective);
    Flags flags(step);
    args.rounds.open(step);
    exchange(step, flags, args.ends, args.pattern, args.rounds);
    step.finish();
  }
};

}  // namespace peerheap::kernel
