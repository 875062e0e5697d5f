// What a halo exchange must give, by the plainest loops: cell by cell, for all ranks in one place.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "peerheap/halo.hpp"
#include "support/reference.hpp"

namespace peerheap::support {

/// One field on all ranks. Layouts have their strides and element sizes filled in.
class HaloReference {
 public:
  HaloReference(std::vector<FieldLayout> layouts, std::vector<HaloAxis> axes, bool corners)
      : layouts_(std::move(layouts)), axes_(std::move(axes)), corners_(corners) {}

  /// A rank's memory from its first element to its last, gaps included.
  [[nodiscard]] Bytes random_field(int rank, std::uint64_t seed) const;

  /// What `rank` holds after an exchange, if all ranks began with their `random_field`.
  [[nodiscard]] Bytes exchanged(int rank, std::uint64_t seed) const;

  /// The same for the reverse exchange.
  [[nodiscard]] Bytes reversed(int rank, std::uint64_t seed) const;

 private:
  struct Cell {
    int rank;
    std::size_t offset;  // in bytes
  };

  /// A halo cell that an exchange writes.
  struct Copy {
    std::size_t offset;
    std::optional<Cell> original;  // none if it is set to zero
    std::vector<int> sides;        // -1, 0 or 1 for each axis
  };

  [[nodiscard]] const FieldLayout& layout(int rank) const { return layouts_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] std::vector<Copy> copies(int rank) const;
  [[nodiscard]] std::optional<Copy> copy_at(int rank, std::vector<std::size_t> index) const;

  std::vector<FieldLayout> layouts_;
  std::vector<HaloAxis> axes_;
  bool corners_;
};

}  // namespace peerheap::support
