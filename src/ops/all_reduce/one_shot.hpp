// All-reduce for medium messages on any memory: every rank copies its input to every peer, raises a flag, and reduces
// what arrives. One hop and one fence; a rank sends W - 1 times the message.
//
// Block b of rank r alone writes its share of `staging[parity][r]` on each peer, and releases it with its
// flag, which block b there acquires. step.hpp says why the slots can be reused. No peer touches the user's arrays.
#pragma once

#include "kernel/flags.hpp"
#include "kernel/reduce.hpp"
#include "kernel/reduce_args.hpp"

namespace peerheap::kernel {

template <class R>
struct AllReduceOneShot {
  using Args = AllReduceArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const int self = workspace.comm.rank;
    const Part part = args.part(grid);
    const std::byte* input = args.input + part.begin;

    auto step = Step<G>::after_stream(group, grid, args.collective, [] {}, input, part.bytes);
    Flags flags(step);
    const auto slot = [&](int owner, int sender) {
      return workspace.comm.at<std::byte>(owner, workspace.staging(step.parity(), sender) + args.offset_in_slot(grid));
    };

    step.post_call();
    if (step.ok()) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        if (has(args.receivers, peer)) copy(lanes, slot(peer, self), input, part.bytes);
      });
    }
    flags.arrive();
    step.check_calls([&](int peer) {
      prefetch(&workspace.header()->flags[grid.block][peer], sizeof(Word));
      prefetch(slot(self, peer), part.bytes);
    });
    if (flags.meet()) {
      admit_next_kernel();
      const Reducer<R> reducer{.workspace = workspace,
                               .arithmetic = args.arithmetic,
                               .sources = {slot(self, 0), workspace.staging_slot, input},
                               .destinations = {nullptr, 0, args.collective.output + part.begin},
                               .copies = 0};
      if (args.receives) reducer.run(lanes_of(group), part.bytes);
    }
    step.close_staging();
    step.finish();
  }
};

}  // namespace peerheap::kernel
