// All-reduce on aligned symmetric buffers, which the ranks reach where they are, between two barriers.
//
// One-shot: every rank reads all of every input, so its link carries W - 1 times the message. It writes only its own
// output, which need not be symmetric and may not be the input. No fence.
//
// Two-shot: rank r reduces slice r and writes the result to everyone, so a link carries 2 (W - 1) / W times the message
// each way. After `open_buffers`, one thread of rank r alone reads and writes a given element of slice r, on all ranks,
// so it works in place. The flag releases those writes, and tells a peer that its input is no longer read.
#pragma once

#include "kernel/flags.hpp"
#include "kernel/reduce.hpp"
#include "kernel/reduce_args.hpp"

namespace peerheap::kernel {

/// It is two-shot if it is given the outputs' stride.
template <class R>
struct AllReduceDirect {
  using Args = AllReduceArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const auto self = static_cast<unsigned>(workspace.comm.rank);
    const bool two_shot = args.output_stride != 0;
    const Part part = args.part(grid, two_shot ? workspace.comm.rank : 0, two_shot ? workspace.comm.size : 1);
    const std::byte* first_input = args.input + part.begin - (self * args.input_stride);
    std::byte* output = args.collective.output + part.begin;

    auto step = Step<G>::after_stream(group, grid, args.collective, [] {}, first_input, output, part.bytes);
    Flags flags(step);
    if (step.open_buffers()) {
      admit_next_kernel();
      const Reducer<R, Sources::symmetric> reducer{
          .workspace = workspace,
          .arithmetic = args.arithmetic,
          .sources = {first_input, args.input_stride, args.input + part.begin},
          .destinations = {output - (self * args.output_stride), args.output_stride, output},
          .copies = two_shot ? workspace.comm.size - 1 : 0};
      reducer.run(lanes_of(group), part.bytes);
    }
    if (two_shot) {
      flags.arrive(/*read_peers=*/true);
      flags.meet();
    } else {
      flags.close_buffers();
    }
    step.finish();
  }
};

}  // namespace peerheap::kernel
