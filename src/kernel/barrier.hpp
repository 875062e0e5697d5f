// The barrier on a stream is the exchange of calls and nothing more: posting one releases the stream's earlier writes,
// and checking it acquires them. One hop and one fence.
#pragma once

#include "kernel/step.hpp"

namespace peerheap::kernel {

struct Barrier {
  using Args = Collective;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    Step step(group, grid, args);
    if (step.open_buffers(/*releases=*/true)) admit_next_kernel();
    step.finish();
  }
};

}  // namespace peerheap::kernel
