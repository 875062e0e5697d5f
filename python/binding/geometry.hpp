// What a shape and its strides mean for the memory behind them. Strides count elements.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "dlpack.hpp"

namespace peerheap::python {

class Geometry {
 public:
  /// Borrows both. No strides means row-major.
  explicit Geometry(const dlpack::Tensor& tensor)
      : shape_(tensor.shape, static_cast<std::size_t>(tensor.ndim)),
        strides_(tensor.strides),
        item_bytes_(std::max(tensor.dtype.bits * tensor.dtype.lanes / 8, 1)) {}

  [[nodiscard]] std::span<const std::int64_t> shape() const { return shape_; }
  [[nodiscard]] std::vector<std::int64_t> strides() const;
  [[nodiscard]] bool empty() const;

  /// Whether the elements fill a range of memory, in any order of the axes. Only then are the next two defined.
  [[nodiscard]] bool dense() const;
  [[nodiscard]] std::size_t count() const;

  /// 0 if the elements lie in row-major order, and else a code for their order: see kernel/layout_code.hpp.
  [[nodiscard]] std::uint32_t layout() const;

  /// The same, but for a row-major array that is not flat, a code for its shape. Axes of length 1 do not count.
  [[nodiscard]] std::uint32_t layout_or_shape() const;

  /// For the same shape: whether each element lies at the same offset.
  [[nodiscard]] bool same_order(const Geometry& other) const;

  /// The offsets of the lowest element and the highest, of an array that is not empty. They saturate beyond any array.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> extent() const;

 private:
  [[nodiscard]] std::int64_t stride(std::size_t axis) const;

  std::span<const std::int64_t> shape_;
  const std::int64_t* strides_;
  std::int64_t item_bytes_;
};

}  // namespace peerheap::python
