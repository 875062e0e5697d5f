// A field with guards around it and a reference to compare it with, for the halo tests.
#pragma once

#include "conformance/harness.hpp"
#include "ops/halo/plan.hpp"
#include "support/halo_reference.hpp"

namespace peerheap::test {

using Lengths = std::vector<std::size_t>;

inline constexpr std::array halo_algorithms{Algorithm::push, Algorithm::one_shot};

/// Dense, with the axes in `order` from the outermost, and `gap` elements after each row.
inline FieldLayout laid_out(DataType type, const Lengths& shape, const Lengths& order, std::size_t gap = 0,
                            std::size_t element_bytes = 0) {
  FieldLayout layout{type, shape, Lengths(shape.size()), element_bytes == 0 ? size_of(type) : element_bytes};
  std::size_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    layout.strides[*axis] = stride;
    stride = (stride * std::max<std::size_t>(shape[*axis], 1)) + (axis == order.rbegin() ? gap : 0);
  }
  return layout;
}

class TestField {
 public:
  /// `layouts` has one for each rank, or one for all.
  TestField(Rank& rank, std::vector<FieldLayout> layouts, const std::vector<HaloAxis>& axes, bool corners = false,
            bool symmetric = false, std::size_t offset = 0)
      : layout(layouts.at(layouts.size() == 1 ? 0 : static_cast<std::size_t>(rank.me))),
        me_(rank.me),
        reference_(layouts.size() == 1 ? std::vector(static_cast<std::size_t>(rank.size), layout) : layouts, axes,
                   corners),
        arena_(rank, most_bytes(layouts), symmetric),
        offset_(offset) {
    fill(0);
  }

  const FieldLayout layout;

  [[nodiscard]] ArrayRef array() const { return {data_, bytes_ / size_of(layout.type), layout.type}; }

  void fill(std::uint64_t seed) {
    const Bytes values = reference_.random_field(me_, seed_ = seed);
    bytes_ = values.size();
    data_ = arena_.place(values, offset_);
  }

  [[nodiscard]] Bytes take() { return arena_.take(); }
  [[nodiscard]] testing::AssertionResult is_untouched() { return holds(reference_.random_field(me_, seed_)); }
  [[nodiscard]] testing::AssertionResult is_exchanged() { return holds(reference_.exchanged(me_, seed_)); }
  [[nodiscard]] testing::AssertionResult is_reversed() { return holds(reference_.reversed(me_, seed_)); }

 private:
  testing::AssertionResult holds(const Bytes& expected) { return same_values(DataType::byte, expected, take()); }

  static std::size_t most_bytes(const std::vector<FieldLayout>& layouts) {
    std::size_t most = 0;
    for (const FieldLayout& each : layouts) most = std::max(most, ops::extent_bytes(each));
    return most;
  }

  int me_;
  support::HaloReference reference_;
  Arena arena_;
  std::size_t offset_;
  std::uint64_t seed_ = 0;
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace peerheap::test
