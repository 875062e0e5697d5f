// All-reduce for large messages: rank r reduces slice r and writes the result to everyone.
// A rank's link carries 2 (W - 1) / W times the message each way.
#pragma once

#include "kernel/flags.hpp"
#include "kernel/reduce.hpp"
#include "kernel/reduce_args.hpp"

namespace peerheap::kernel {

/// On aligned symmetric buffers, with no staging copy.
///
/// After `open_buffers`, one thread of rank r alone reads and writes a given element of slice r, on all ranks, so it
/// works in place. The flag releases those writes, and tells a peer that its input is no longer read.
template <class R>
struct AllReduceTwoShot {
  using Args = AllReduceArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const int self = workspace.comm.rank;
    const Part part = args.part(grid, self, workspace.comm.size);
    const std::byte* input = args.input + part.begin;
    std::byte* output = args.collective.output + part.begin;
    const Reducer<R> reducer{
        .workspace = workspace,
        .arithmetic = args.arithmetic,
        .sources = {input - (static_cast<unsigned>(self) * args.input_stride), args.input_stride, input},
        .destinations = {output - (static_cast<unsigned>(self) * args.output_stride), args.output_stride, output},
        .copies = workspace.comm.size - 1};

    wait_for_stream(input, output, part.bytes, workspace.comm.counters, workspace.progress);
    Step step(group, grid, args.collective);

    Flags flags(step);

    if (step.open_buffers()) {
      admit_next_kernel();
      reducer.run(lanes_of(group), part.bytes);
    }
    flags.arrive(/*read_peers=*/true);
    flags.meet();
    step.finish();
  }
};

/// On any memory.
///
/// Block b of rank r alone writes its share of `staging[parity][r]` on every rank: on each peer its input for that
/// peer's slice, released by one flag, and at home the result of its own slice, released by the next. The peers fetch
/// that straight into their outputs. step.hpp says why the slots can be reused. No peer touches the user's arrays.
template <class R>
struct AllReduceTwoShotStaged {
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
        copy(lanes, slot(peer, self), args.input + part(peer).begin, part(peer).bytes);
      });
    }
    flags.arrive();
    step.check_calls();
    if (flags.meet()) {
      admit_next_kernel();
      std::byte* offered = slot(self, self);
      const Reducer<R> reducer{.workspace = workspace,
                               .arithmetic = args.arithmetic,
                               .sources = {slot(self, 0), workspace.staging_slot, args.input + part(self).begin},
                               .destinations = {offered, 0, args.receives ? output + part(self).begin : offered},
                               .copies = args.receives && args.receivers != 0 ? 1 : 0};
      reducer.run(lanes_of(group), part(self).bytes);
    }
    flags.arrive();
    if (flags.meet() && args.receives) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        copy(lanes, output + part(peer).begin, slot(peer, peer), part(peer).bytes);
      });
    }
    step.close_staging();
    step.finish();
  }
};

}  // namespace peerheap::kernel
