// An exchange of long segments in which a sender's receivers all get the same bytes, so that it loads them once. They
// go straight into the peers' outputs if those are symmetric. Else the sender stages them at home, and the peers fetch
// them. rounds.hpp has the protocol.
#pragma once

#include "kernel/rounds.hpp"
#include "kernel/spread.hpp"
#include "ops/exchange/pattern.hpp"

namespace peerheap::kernel {

template <class Pattern>
struct FanOut {
  struct Args {
    Ends ends;
    Rounds rounds;
    Pattern pattern;
    Segment own;       // what this rank sends
    RankMask targets;  // whom it writes that for. One peer stands for all where it is staged

    /// Worked out on the host, since the kernel has no registers to spare.
    static Args of(const Ends& ends, const Rounds& rounds, const Pattern& pattern) {
      const Handle& comm = ends.collective.workspace.comm;
      Args args{ends, rounds, pattern, {}, 0};
      for (int i = 0; i < comm.size; ++i) {
        const int rank = ends.collective.workspace.other(i);
        const Segment segment = pattern.of(comm.rank, rank);
        if (segment.bytes == 0) continue;
        args.own = segment;
        if (rounds.direct || rank == comm.rank || args.targets == 0) args.targets |= RankMask{1} << rank;
      }
      return args;
    }
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.ends.collective.workspace;
    const Rounds& rounds = args.rounds;
    const int self = workspace.comm.rank;

    wait_for_stream();
    Step step(group, grid, args.ends.collective);
    Flags flags(step);
    const auto offer = [&](std::uint32_t round) {
      const Range part = rounds.part(grid, round, args.own.bytes);
      const std::byte* from = args.ends.input + args.own.from + part.begin;
      const auto place_for = [&](int rank) -> std::byte* {
        std::byte* to = rounds.direct || rank == self ? args.ends.output_of(rank) + args.own.to + part.begin
                                                      : rounds.slot(step, round, self, self);
        return has(args.targets, rank) && to != from ? to : nullptr;
      };
      spread(lanes_of(group), from, part.bytes, workspace.comm.size,
             [&](int i) { return place_for(workspace.other(i)); });
    };
    const auto fetch = [&](std::uint32_t round) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        const Segment segment = args.pattern.of(peer, self);
        const Range part = rounds.part(grid, round, segment.bytes);
        copy<Streaming::destination>(lanes, args.ends.collective.output + segment.to + part.begin,
                                     rounds.slot(step, round, peer, peer), part.bytes);
      });
    };

    rounds.open(step);
    if (!rounds.direct) step.sync();  // whole warps must enter `spread`
    rounds.run(step, flags, offer, fetch);
    step.finish();
  }
};

}  // namespace peerheap::kernel
