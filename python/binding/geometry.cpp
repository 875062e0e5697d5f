#include "geometry.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "bootstrap/bytes.hpp"
#include "kernel/layout_code.hpp"

namespace peerheap::python {
namespace {

using kernel::layout_code;
using kernel::LayoutKind;

constexpr std::int64_t far = std::int64_t{1} << 48;

/// Wraps around, as the shape of an empty array may.
std::size_t product(std::span<const std::int64_t> lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), std::size_t{1}, [](std::size_t so_far, std::int64_t length) {
    return so_far * static_cast<std::size_t>(length);
  });
}

}  // namespace

std::int64_t Geometry::stride(std::size_t axis) const {
  if (strides_ == nullptr) return static_cast<std::int64_t>(product(shape_.subspan(axis + 1)));
  // CuPy 14 divides a negative stride by the item's size as if it had no sign. Multiplying it back undoes that.
  const std::int64_t given = strides_[axis];
  return given < far
             ? given
             : static_cast<std::int64_t>(static_cast<std::uint64_t>(given) * static_cast<std::uint64_t>(item_bytes_)) /
                   item_bytes_;
}

std::vector<std::int64_t> Geometry::strides() const {
  std::vector<std::int64_t> all(shape_.size());
  for (std::size_t axis = 0; axis < all.size(); ++axis) all[axis] = stride(axis);
  return all;
}

bool Geometry::empty() const { return std::ranges::count(shape_, 0) != 0; }

std::size_t Geometry::count() const { return product(shape_); }

// From the innermost axis outwards, each must step over exactly what those before it cover.
bool Geometry::dense() const {
  if (empty()) return true;
  std::int64_t covered = 1;
  for (auto left = std::ranges::count_if(shape_, [](std::int64_t length) { return length != 1; }); left > 0; --left) {
    std::size_t axis = 0;
    while (axis < shape_.size() && (shape_[axis] <= 1 || stride(axis) != covered)) ++axis;
    if (axis == shape_.size() || __builtin_mul_overflow(covered, shape_[axis], &covered)) return false;
  }
  return true;
}

std::uint32_t Geometry::layout() const {
  if (empty()) return 0;
  // Neighbouring axes that count as one are merged. A single run that is left is row-major.
  std::string runs;
  std::int64_t length = 1;
  std::int64_t step = 0;
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    if (shape_[axis] == 1) continue;
    if (length != 1 && step != shape_[axis] * stride(axis)) runs += bootstrap::pack(std::exchange(length, 1), step);
    length *= shape_[axis];
    step = stride(axis);
  }
  if (runs.empty()) return 0;
  return layout_code(LayoutKind::permuted, bootstrap::fingerprint(runs + bootstrap::pack(length, step)) >> 8);
}

std::uint32_t Geometry::layout_or_shape() const {
  if (shape_.size() < 2 || empty()) return 0;
  if (const std::uint32_t order = layout(); order != 0) return order;
  std::array<std::uint64_t, 2> first{};
  std::uint64_t mixed = 0;
  std::size_t axes = 0;
  for (const std::int64_t length : shape_) {
    if (length == 1) continue;
    if (axes < first.size()) first.at(axes) = static_cast<std::uint64_t>(length);
    mixed = (mixed + static_cast<std::uint64_t>(length)) * 0x9E3779B97F4A7C15;
    ++axes;
  }
  if (axes < 2) return 0;
  if (axes == 2 && first[0] < 1U << kernel::layout_value_bits) return layout_code(LayoutKind::two_axes, first[0]);
  if (axes == 3 && std::ranges::max(first) < 1024)
    return layout_code(LayoutKind::three_axes, (first[0] << 10) | first[1]);
  return layout_code(LayoutKind::other_shape, mixed >> (64 - kernel::layout_value_bits));
}

bool Geometry::same_order(const Geometry& other) const {
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    if (shape_[axis] != 1 && stride(axis) != other.stride(axis)) return empty();
  }
  return true;
}

std::pair<std::int64_t, std::int64_t> Geometry::extent() const {
  std::pair<std::int64_t, std::int64_t> ends{0, 0};
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(shape_[axis] - 1, stride(axis), &reach)) reach = far;
    (reach < 0 ? ends.first : ends.second) += std::clamp(reach, -far, far);
  }
  return ends;
}

}  // namespace peerheap::python
