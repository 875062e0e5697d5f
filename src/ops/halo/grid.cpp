#include "ops/halo/grid.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

#include "ops/halo/device/box.hpp"

namespace peerheap::ops {
namespace {

std::vector<std::vector<int>> directions(const HaloRequest& request) {
  std::vector<std::vector<int>> all{{}};
  for (const HaloAxis& axis : request.axes) {
    std::vector<std::vector<int>> longer;
    for (const auto& start : all) {
      const bool straight = std::ranges::all_of(start, std::logical_not());
      const int reach = axis.width != 0 && (straight || request.options.corners) ? 1 : 0;
      for (int step = -reach; step <= reach; ++step) longer.emplace_back(start).push_back(step);
    }
    all = std::move(longer);
  }
  std::erase(all, std::vector<int>(request.axes.size()));
  return all;
}

}  // namespace

std::size_t Region::count() const {
  return std::accumulate(lengths.begin(), lengths.end(), std::size_t{1}, std::multiplies());
}

bool Region::contains(const Region& other) const {
  for (std::size_t axis = 0; axis < start.size(); ++axis) {
    if (other.start[axis] < start[axis] || other.start[axis] + other.lengths[axis] > start[axis] + lengths[axis])
      return false;
  }
  return true;
}

bool Face::faces(const Face& other) const {
  return field == other.field && std::ranges::equal(direction, other.direction, {}, std::negate());
}

HaloGrid::HaloGrid(std::vector<HaloRequest> requests) : requests_(std::move(requests)) {
  check_common_parts();
  for (int rank = 0; rank < ranks(); ++rank) {
    for (std::size_t axis = 0; axis < request(0).axes.size(); ++axis) check_neighbours(rank, axis);
    for (const Face& face : faces(rank)) {
      if (face.bytes < kernel::stream_limit) continue;
      throw InvalidArgument(text("halo: on rank ", rank, ' ', request(0).field_name(face.field), " has a face of ",
                                 face.bytes, " bytes, and must stay below ", kernel::stream_limit),
                            rank, halo_planning);
    }
  }
}

void HaloGrid::check_common_parts() const {
  const auto first = request(0).common_part();
  for (int rank = 1; rank < ranks(); ++rank) {
    const auto other = request(rank).common_part();
    // The first line holds the counts, so lists of different lengths differ there.
    if (const auto [ours, theirs] = std::ranges::mismatch(first, other); ours != first.end()) {
      throw Mismatch(text("halo: rank 0 asked for ", *ours, ", and rank ", rank, " for ", *theirs), rank,
                     halo_planning);
    }
  }
}

void HaloGrid::check_neighbours(int rank, std::size_t axis) const {
  const auto peer = neighbour(rank, axis, 1);
  if (!peer || request(0).axes[axis].width == 0) return;
  for (std::size_t field = 0; field < request(0).fields.size(); ++field) {
    const Lengths& ours = request(rank).fields[field].shape;
    const Lengths& theirs = request(*peer).fields[field].shape;
    for (std::size_t across = 0; across < ours.size(); ++across) {
      if (across == axis || ours[across] == theirs[across]) continue;
      throw Mismatch(text("halo: ranks ", rank, " and ", *peer, " are neighbours along axis ", axis,
                          ", and their faces differ on axis ", across, ": ", request(0).field_name(field),
                          " has shapes ", tuple_text(ours), " and ", tuple_text(theirs)),
                     *peer, halo_planning);
    }
  }
}

std::optional<int> HaloGrid::neighbour(int rank, std::size_t axis, int step) const {
  const auto& axes = request(0).axes;
  int stride = 1;
  for (std::size_t inner = axis + 1; inner < axes.size(); ++inner) stride *= axes[inner].ranks;
  const int here = rank / stride % axes[axis].ranks;
  const int there = (here + step + axes[axis].ranks) % axes[axis].ranks;
  if (there != here + step && axes[axis].boundary != Boundary::periodic) return std::nullopt;
  return rank + ((there - here) * stride);
}

std::optional<Face> HaloGrid::face(int rank, std::size_t field, const std::vector<int>& direction) const {
  const FieldLayout& layout = request(rank).fields[field];
  Face made{field, direction, rank, {}, {}, 0};
  for (std::size_t axis = 0; axis < direction.size(); ++axis) {
    const auto [ranks, width, boundary] = request(0).axes[axis];
    const int step = direction[axis];
    if (boundary == Boundary::keep && !neighbour(rank, axis, step)) return std::nullopt;
    if (made.peer) made.peer = neighbour(*made.peer, axis, step);

    const std::size_t interior = layout.shape[axis] - (2 * width);
    made.edge.lengths.push_back(step == 0 ? interior : width);
    made.edge.start.push_back(step == 1 ? interior : width);
    made.halo.start.push_back(step == 1 ? interior + width : width * static_cast<std::size_t>(step + 1));
  }
  made.halo.lengths = made.edge.lengths;
  made.bytes = made.edge.count() * layout.element_bytes;
  return made;
}

std::vector<Face> HaloGrid::faces(int rank) const {
  std::vector<Face> all;
  const auto ways = directions(request(0));
  for (std::size_t field = 0; field < request(0).fields.size(); ++field) {
    for (const auto& direction : ways) {
      if (auto made = face(rank, field, direction); made && made->bytes != 0) all.push_back(std::move(*made));
    }
  }
  return all;
}

Lengths HaloGrid::axis_order(std::size_t field) const {
  const Lengths& strides = request(0).fields[field].strides;
  Lengths order(strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t axis) { return strides[axis]; });
  return order;
}

std::vector<Region> HaloGrid::pieces(int rank, std::size_t field) const {
  std::vector<Region> all{{}};
  for (std::size_t axis = 0; axis < request(0).axes.size(); ++axis) {
    const std::size_t width = request(0).axes[axis].width;
    const std::size_t length = request(rank).fields[field].shape[axis];
    const std::set cuts{width, 2 * width, length - (2 * width), length - width};
    std::vector<Region> finer;
    for (const Region& region : all) {
      for (auto from = cuts.begin(), to = std::next(from); to != cuts.end(); ++from, ++to) {
        Region& piece = finer.emplace_back(region);
        piece.start.push_back(*from);
        piece.lengths.push_back(*to - *from);
      }
    }
    all = std::move(finer);
  }
  return all;
}

}  // namespace peerheap::ops
