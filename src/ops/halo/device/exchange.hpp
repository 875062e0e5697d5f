// The halo exchange, whole or in two halves. round.hpp has the protocol.
#pragma once

#include "ops/halo/device/round.hpp"

namespace peerheap::kernel {

/// It waits for nobody and has no sequence number, so other collectives may follow before its end.
template <Wire wire, class Unit>
struct HaloBegin {
  using Args = HaloArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Round<wire, Direction::forward, G, Unit> round(group, grid, args);
    admit_next_kernel();
    round.send(!has_failed(args.collective.workspace.comm));
  }
};

template <Wire wire, class Unit>
struct HaloExchange {
  using Args = HaloArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Round<wire, Direction::forward, G, Unit> round(group, grid, args);
    NeighbourStep<G> step(group, grid, args.collective);
    round.greet(step);
    if (args.sends) round.send(step.ok());
    round.meet(step);
    round.receive(step);
    round.finish(step);
  }
};

}  // namespace peerheap::kernel
