// The halo exchange, whole or in two halves. round.hpp has the protocol.
#pragma once

#include "ops/halo/device/round.hpp"

namespace peerheap::kernel {

/// It is no step of the communicator, so that it waits for nobody and other collectives may follow before its end.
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
    Step step(group, grid, args.collective);
    step.post_call();
    if (args.sends) round.send(step.ok());
    if (grid.block == 0) step.check_calls();
    step.admit_next_kernel_early();
    round.receive(step);
    round.finish(step);
  }
};

}  // namespace peerheap::kernel
