// Sharing threads out among ranks, so that the latencies of their copies overlap.
#pragma once

#include "kernel/kernel.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

/// One thread's part when some threads are cut into subgroups of whole warps: the jobs `first`, `first + step` and so
/// on.
struct Assignment {
  Lanes lanes;
  int first;
  int step;

  PEERHEAP_HOST_DEVICE static Assignment of(Lanes all, int jobs) {
    const int warps = all.size / warp_size;
    const int subgroups = jobs < warps ? jobs : warps;
    if (subgroups <= 1) return {all, 0, 1};
    const int subgroup_size = warps / subgroups * warp_size;
    const int subgroup = all.lane / subgroup_size;
    return {{all.lane - (subgroup * subgroup_size), subgroup_size}, subgroup < subgroups ? subgroup : jobs, subgroups};
  }
};

/// Calls `job(lanes, rank)` for the first `count` ranks in the order of `Workspace::other`.
template <Group G, class Job>
PEERHEAP_HOST_DEVICE void for_each_rank(const G& group, const Workspace& workspace, int count, Job job) {
  const Assignment mine = Assignment::of(lanes_of(group), count);
  PEERHEAP_NO_UNROLL
  for (int i = mine.first; i < count; i += mine.step) job(mine.lanes, workspace.other(i));
}

template <Group G, class Job>
PEERHEAP_HOST_DEVICE void for_each_other(const G& group, const Workspace& workspace, Job job) {
  for_each_rank(group, workspace, workspace.comm.size - 1, job);
}

/// The threads of a whole grid. Unless a block is full, its last warp is left to exchange the calls, and gets lane -1.
template <Group G>
PEERHEAP_HOST_DEVICE Lanes data_lanes(const G& group, Grid grid) {
  const int in_block =
      group.size() > warp_size && group.size() < block_threads ? group.size() - warp_size : group.size();
  return {group.lane() < in_block ? (grid.block * in_block) + group.lane() : -1, grid.blocks * in_block};
}

}  // namespace peerheap::kernel
