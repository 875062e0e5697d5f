// What one rank asks of a halo plan, and the checks that need nothing else.
#pragma once

#include <string>
#include <vector>

#include "base/text.hpp"
#include "peerheap/halo.hpp"

namespace peerheap::ops {

inline constexpr const char* halo_planning = "halo";

using Lengths = std::vector<std::size_t>;

/// Fills in the strides and the element's size. Throws InvalidArgument, which starts with `name`.
FieldLayout complete_layout(const std::string& name, FieldLayout layout, std::size_t axes);

/// The bytes from a complete layout's first element to the end of its last.
std::size_t extent_bytes(const FieldLayout& layout);

struct HaloRequest {
  std::vector<FieldLayout> fields;
  std::vector<HaloAxis> axes;
  HaloOptions options;

  /// With complete layouts. Throws InvalidArgument.
  [[nodiscard]] HaloRequest checked(int ranks) const;

  /// All that must be the same on every rank, one line a subject.
  [[nodiscard]] std::vector<std::string> common_part() const;

  /// Such as "field 2", or "the field" if there is one.
  [[nodiscard]] std::string field_name(std::size_t index) const {
    return fields.size() == 1 ? "the field" : text("field ", index);
  }

  [[nodiscard]] std::string encode() const;
  static HaloRequest decode(std::string_view bytes);
};

}  // namespace peerheap::ops
