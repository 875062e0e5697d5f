// The tables that a plan's kernels follow, for arrays with given strides. Pure logic.
#pragma once

#include <vector>

#include "ops/halo/device/args.hpp"
#include "ops/halo/remote_faces.hpp"

namespace peerheap::ops {

/// The arrays that a call takes.
struct HaloArrays {
  std::vector<FieldLayout> layouts;  // complete

  /// For callers whose edges and halos are apart, as apex's are. The plan has one field, whose first axis has length 4
  /// and the only halo, of width 1. Each of those four rows is an array of its own, with a first axis of length 1.
  bool rows_apart = false;
};

struct HaloTables {
  HaloTables(const HaloGrid& grid, const bootstrap::RankMap& rank_map, const BufferLayout& buffer_layout,
             const HaloArrays& arrays);

  /// The most bytes that all of `faces` can be moved in at a time, if the arrays are aligned.
  [[nodiscard]] std::size_t unit() const;

  std::vector<kernel::FaceTask> faces;

  /// Only if there is a RemoteFaces: `faces` for the reverse exchange, its two halves, and what HaloPack takes.
  std::vector<kernel::FaceTask> reversed;
  std::vector<kernel::FaceTask> intra_node;
  std::vector<kernel::FaceTask> inter_node;
  std::vector<kernel::FaceTask> packed;

  std::vector<kernel::SumTask> sums;
  std::vector<kernel::Addend> addends;
  std::vector<kernel::Level> levels;
};

}  // namespace peerheap::ops
