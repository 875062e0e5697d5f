// All-reduce for large messages on any memory: rank r reduces slice r and all get the result from it.
// A rank's link carries 2 (W - 1) / W times the message each way.
#pragma once

#include "kernel/flags.hpp"
#include "kernel/reduce.hpp"
#include "kernel/reduce_args.hpp"

namespace peerheap::kernel {

/// Block b of rank r alone writes its share of `staging[parity][r]` on every rank: on each peer its input for that
/// peer's slice, released by one flag, and at home the result of its own slice, released by the next. The peers fetch
/// that straight into their outputs. step.hpp says why the slots can be reused. No peer touches the user's arrays.
template <class R>
struct AllReduceTwoShot {
  using Args = AllReduceArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const int self = workspace.comm.rank;
    std::byte* output = args.collective.output;
    const auto part = [&](int slice) { return args.part(grid, slice, workspace.comm.size); };

    wait_for_stream();
    Step step(group, grid, args.collective);
    Flags flags(step);
    const auto slot = [&](int owner, int sender) {
      return workspace.comm.at<std::byte>(owner, workspace.staging(step.parity(), sender) + args.offset_in_slot(grid));
    };

    step.post_call();
    if (step.ok()) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        copy<Streaming::source>(lanes, slot(peer, self), args.input + part(peer).begin, part(peer).bytes);
      });
    }
    flags.arrive();
    step.check_calls();
    if (flags.meet()) {
      admit_next_kernel();
      std::byte* offered = slot(self, self);
      const Reducer<R, Sources::streaming> reducer{
          .workspace = workspace,
          .arithmetic = args.arithmetic,
          .sources = {slot(self, 0), workspace.staging_slot, args.input + part(self).begin},
          .destinations = {offered, 0, args.receives ? output + part(self).begin : offered},
          .copies = args.receives && args.receivers != 0 ? 1 : 0};
      reducer.run(lanes_of(group), part(self).bytes);
    }
    flags.arrive();
    if (flags.meet() && args.receives) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        copy<Streaming::destination>(lanes, output + part(peer).begin, slot(peer, peer), part(peer).bytes);
      });
    }
    step.close_staging();
    step.finish();
  }
};

}  // namespace peerheap::kernel
