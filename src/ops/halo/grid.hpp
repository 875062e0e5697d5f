// Which cells each rank exchanges with whom. Every rank works this out for all, from what all have asked. Pure logic.
#pragma once

#include <optional>
#include <vector>

#include "ops/halo/request.hpp"

namespace peerheap::ops {

/// A box of a field, in elements.
struct Region {
  Lengths start;
  Lengths lengths;

  [[nodiscard]] std::size_t count() const;
  [[nodiscard]] bool contains(const Region& other) const;
};

/// A face, an edge or a corner of one field.
struct Face {
  std::size_t field;
  std::vector<int> direction;  // -1, 0 or 1 for each axis
  std::optional<int> peer;     // none for a halo that is set to zero
  Region edge;
  Region halo;
  std::size_t bytes;

  /// Whether `other`, which is the peer's, is the far end of this.
  [[nodiscard]] bool faces(const Face& other) const;
};

class HaloGrid {
 public:
  /// From each rank's checked request. Throws Mismatch or InvalidArgument, on all ranks alike.
  explicit HaloGrid(std::vector<HaloRequest> requests);

  [[nodiscard]] int ranks() const { return static_cast<int>(requests_.size()); }
  [[nodiscard]] const HaloRequest& request(int rank) const { return requests_[static_cast<std::size_t>(rank)]; }

  /// Those that are not empty or left as they are, by field and then by direction.
  [[nodiscard]] std::vector<Face> faces(int rank) const;

  /// A field's axes in the order of a face's stream, from the innermost: that of rank 0's memory.
  [[nodiscard]] Lengths axis_order(std::size_t field) const;

  /// The interior, cut into boxes of which each lies wholly inside or outside any edge.
  [[nodiscard]] std::vector<Region> pieces(int rank, std::size_t field) const;

 private:
  /// The rank one step along an axis, if there is one.
  [[nodiscard]] std::optional<int> neighbour(int rank, std::size_t axis, int step) const;
  [[nodiscard]] std::optional<Face> face(int rank, std::size_t field, const std::vector<int>& direction) const;
  void check_common_parts() const;
  void check_neighbours(int rank, std::size_t axis) const;

  std::vector<HaloRequest> requests_;
};

}  // namespace peerheap::ops
