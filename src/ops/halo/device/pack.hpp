// Lays the faces whose neighbours are on other machines side by side, for the network. It waits for nobody.
#pragma once

#include "ops/halo/device/round.hpp"

namespace peerheap::kernel {

/// A task's `remote` is its face's offset in `args.shared`. In reverse it takes the halos, and clears them.
template <Direction direction>
struct HaloPack {
  using Args = HaloArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    PEERHEAP_NO_UNROLL
    for (auto i = static_cast<std::uint32_t>(grid.block); i < args.face_count;
         i += static_cast<unsigned>(grid.blocks)) {
      const FaceTask task = args.faces[i];
      constexpr bool forward = direction == Direction::forward;
      const Cells cells(args.arrays[forward ? task.edge_array : task.halo_array], forward ? task.edge : task.halo,
                        args.levels);
      cells.copy</*inward=*/false>(lanes_of(group), args.shared + task.remote, task.begin, task.end);
      if constexpr (!forward) {
        group.sync();
        fill_cells({0, 1, lanes_of(group)}, cells, task.begin, task.end, 0);
      }
    }
  }
};

}  // namespace peerheap::kernel
