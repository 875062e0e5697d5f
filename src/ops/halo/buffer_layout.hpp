// How a plan's faces travel: the wire, each face's slot and flags on both ends, and the shape of the launch. It depends
// on sizes alone, and not on strides. Pure logic.
#pragma once

#include <vector>

#include "ops/halo/grid.hpp"
#include "tuning/cost_model.hpp"

namespace peerheap::ops {

/// Where a face arrives.
struct Slot {
  std::size_t offset;      // in a half of the inbox
  std::size_t first_flag;  // it has one for each part
};

struct PlacedFace {
  Face face;
  Slot local{};
  Slot remote{};
  std::size_t part = 0;         // the bytes of one task
  std::size_t peers_index = 0;  // of the far end, among the peer's faces
};

struct BufferLayout {
  /// `block_cap` must be the same on all ranks.
  BufferLayout(const HaloGrid& grid, int rank, Link link, std::size_t block_cap);

  /// The bytes of a task, such that `subgroups` share `total` bytes of which these are some.
  [[nodiscard]] static std::size_t part_of(std::size_t bytes, std::size_t total, std::size_t subgroups);

  [[nodiscard]] bool sends_packets() const { return algorithm == Algorithm::push; }
  [[nodiscard]] std::size_t shared_bytes() const { return flag_bytes + (2 * half_bytes); }

  // The same on all ranks.
  Algorithm algorithm;
  std::size_t flag_bytes = 0;
  std::size_t half_bytes = 0;

  std::vector<PlacedFace> faces;
  std::size_t blocks;
  std::size_t warps;  // with tasks, in each block; 1 where a subgroup is a block
  std::size_t subgroups;
  std::size_t threads;
  std::size_t face_bytes = 0;  // that go to other ranks in one exchange
  std::size_t bytes_sent = 0;  // the same with their flags
};

}  // namespace peerheap::ops
