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
  HaloTables(const HaloGrid& grid, const bootstrap::Roster& roster, const Wiring& wiring, const HaloArrays& arrays);

  /// The most bytes that all of `faces` can be moved in at a time, if the arrays are aligned.
  [[nodiscard]] std::size_t unit() const;

  std::vector<protocol::FaceTask> faces;

  /// Only if there is a Border: `faces` for the reverse exchange, its two halves, and what HaloPack takes.
  std::vector<protocol::FaceTask> reversed;
  std::vector<protocol::FaceTask> near;
  std::vector<protocol::FaceTask> far;
  std::vector<protocol::FaceTask> packed;

  std::vector<protocol::SumTask> sums;
  std::vector<protocol::Addend> addends;
  std::vector<protocol::Level> levels;
};

}  // namespace peerheap::ops
