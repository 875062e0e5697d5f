// Kernels that wait for nobody, for the schedules that move their data by copies.
#pragma once

#include "kernel/reduce.hpp"

namespace peerheap::kernel {

/// Equally long runs of bytes, each at a pitch from the last, and a way to share them out among blocks.
struct Slabs {
  std::size_t count;
  std::size_t bytes;

  /// Calls `job(slab, part)` for this block's parts, which start at multiples of 16 and are below 4 GiB.
  template <class Job>
  PEERHEAP_HOST_DEVICE void for_each_part(Grid grid, Job job) const {
    constexpr std::size_t share = std::size_t{64} * 1024;
    const std::size_t parts = (bytes + share - 1) / share;
    PEERHEAP_NO_UNROLL
    for (std::size_t i = static_cast<unsigned>(grid.block); i < count * parts; i += static_cast<unsigned>(grid.blocks))
      job(i / parts, share_of(bytes, share, i % parts));
  }
};

struct CopySlabs {
  struct Args {
    std::byte* destination;
    const std::byte* source;
    std::size_t destination_pitch;
    std::size_t source_pitch;
    Slabs slabs;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    args.slabs.for_each_part(grid, [&](std::size_t slab, Range part) {
      copy(lanes_of(group), args.destination + (slab * args.destination_pitch) + part.begin,
           args.source + (slab * args.source_pitch) + part.begin, part.bytes);
    });
  }
};

struct ReduceSlabsArgs {
  Workspace workspace;
  const std::byte* received;    // rank 0's slabs; they and their pitch are aligned
  std::size_t received_stride;  // to the next rank's
  const std::byte* own;
  std::byte* output;
  std::size_t received_pitch;
  std::size_t own_pitch;
  std::size_t output_pitch;
  Slabs slabs;
  Arithmetic arithmetic;
  int divisor = 0;  // as in Reducer
};

template <class R>
struct ReduceSlabs {
  using Args = ReduceSlabsArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    args.slabs.for_each_part(grid, [&](std::size_t slab, Range part) {
      const PerRank<const std::byte> sources{args.received + (slab * args.received_pitch) + part.begin,
                                             args.received_stride, args.own + (slab * args.own_pitch) + part.begin};
      Reducer<R>{args.workspace,
                 args.arithmetic,
                 sources,
                 {nullptr, 0, args.output + (slab * args.output_pitch) + part.begin},
                 0,
                 args.divisor}
          .run(lanes_of(group), static_cast<std::uint32_t>(part.bytes));
    });
  }
};

/// Fills an output with NaN if the communicator has failed, which copies and matmuls know nothing of.
struct Poison {
  struct Args {
    Handle comm;
    std::byte* output;
    std::size_t bytes;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    admit_next_kernel();
    if (!has_failed(args.comm)) return;
    fill_with_nan({(grid.block * group.size()) + group.lane(), grid.blocks * group.size()}, args.output, args.bytes);
  }
};

}  // namespace peerheap::kernel
