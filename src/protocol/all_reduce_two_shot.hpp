// All-reduce for large messages: rank r reduces slice r and writes the result to everyone.
// A rank's link carries 2 (W - 1) / W times the message each way.
#pragma once

#include "protocol/all_reduce_args.hpp"
#include "protocol/reduce.hpp"

namespace peerheap::protocol {

/// On aligned symmetric buffers, with no staging copy.
///
/// The calls are the opening barrier: posting one offers the rank's input and gives up its output, and each block
/// acquires and checks them all before it touches either. On GPU memory, posting needs no fence: the input was written
/// by kernels that have ended, so it is in its owner's L2 cache, which is where peers read it. Then one thread of rank
/// r alone reads and writes a given element of slice r, on all ranks, so it works in place. The flag of phase 0
/// releases those writes, and tells a peer that its input is no longer read.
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
        .op = args.op,
        .sources = {input - (static_cast<unsigned>(self) * args.input_stride), args.input_stride, input},
        .destinations = {output - (static_cast<unsigned>(self) * args.output_stride), args.output_stride, output},
        .copies = workspace.comm.size - 1};

    wait_for_stream(input, output, part.bytes, workspace.comm.counters, workspace.progress);
    Step step(group, grid, args.collective);

    // Memory that is not the GPU's own has no single place where a finished kernel's writes are sure to be.
    workspace.in_host_memory ? step.template post_call<Order::synchronizing>() : step.post_call();
    Word failed_peer = 0;  // read with each poll: as late as the calls, and at no cost in time
    step.template check_calls<Order::synchronizing>([&](int /*peer*/) { failed_peer = step.failed_peer(); });
    step.stop_if(failed_peer);
    if (step.sync()) {
      admit_next_kernel();
      reducer.run(lanes_of(group), part.bytes);
    }
    step.arrive(0, /*read_peers=*/true);
    step.meet(0);
    step.finish();
  }
};

/// On any memory.
///
/// Block b of rank r alone writes its shares of `staging[parity][r]` on each peer: in the slot's first half its input
/// for that peer's slice, released by the flag of phase 0, and in the second half the result of its own slice, released
/// by that of phase 1. step.hpp says why the slots can be reused. No peer touches the user's arrays.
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
    const auto inputs = [&](int owner, int sender) {
      return workspace.comm.at<std::byte>(owner, workspace.staging(step.parity(), sender) + args.offset_in_slot(grid));
    };
    const auto results = [&](int owner, int sender) { return inputs(owner, sender) + (workspace.staging_slot / 2); };

    step.post_call();
    if (step.ok()) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        copy(lanes, inputs(peer, self), args.input + part(peer).begin, part(peer).bytes);
      });
    }
    step.arrive(0);
    step.check_calls();
    if (step.meet(0)) {
      admit_next_kernel();
      const Reducer<R> reducer{.workspace = workspace,
                               .op = args.op,
                               .sources = {inputs(self, 0), workspace.staging_slot, args.input + part(self).begin},
                               .destinations = {results(0, self), workspace.comm.stride, output + part(self).begin},
                               .copies = workspace.comm.size - 1};
      reducer.run(lanes_of(group), part(self).bytes);
    }
    step.arrive(1);
    if (step.meet(1)) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        copy(lanes, output + part(peer).begin, results(self, peer), part(peer).bytes);
      });
    }
    step.finish();
  }
};

}  // namespace peerheap::protocol
