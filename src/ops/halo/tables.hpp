// The tables that a plan's kernels follow, for arrays with given strides. Pure logic.
#pragma once

#include <vector>

#include "ops/halo/wiring.hpp"
#include "protocol/halo/args.hpp"

namespace peerheap::ops {

/// The arrays that a call takes.
struct HaloArrays {
  std::vector<FieldLayout> layouts;  // complete

  /// For callers whose edges and halos are apart, as apex's are. The plan has one field, whose first axis has length 4
  /// and the only halo, of width 1. Each of those four rows is an array of its own, with a first axis of length 1.
  bool rows_apart = false;
};

struct HaloTables {
  HaloTables(const HaloGrid& grid, int rank, const Wiring& wiring, const HaloArrays& arrays);

  std::vector<protocol::FaceTask> faces;
  std::vector<protocol::SumTask> sums;
  std::vector<protocol::Addend> addends;
  std::vector<protocol::Level> levels;
};

}  // namespace peerheap::ops
