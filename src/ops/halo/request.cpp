#include "ops/halo/request.hpp"

#include <algorithm>
#include <numeric>

#include "base/algorithms.hpp"
#include "base/data_types.hpp"
#include "base/sizes.hpp"
#include "bootstrap/bytes.hpp"
#include "peerheap/limits.hpp"

namespace peerheap::ops {
namespace {

using bootstrap::pack;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw InvalidArgument(text(parts...), -1, halo_planning);
}

/// Saturates above the limit of an array.
std::size_t times(std::size_t a, std::size_t b) {
  std::size_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? byte_limit + 1 : std::min(product, byte_limit + 1);
}

/// From the shortest stride up, each must step over all that the shorter ones reach.
bool may_overlap(const FieldLayout& layout) {
  Lengths axes(layout.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {}, [&](std::size_t axis) { return layout.strides[axis]; });
  std::size_t reach = 0;
  for (const std::size_t axis : axes) {
    if (layout.shape[axis] > 1 && layout.strides[axis] <= reach) return true;
    reach += (layout.shape[axis] - 1) * layout.strides[axis];
  }
  return false;
}

void check_axes(const std::vector<HaloAxis>& axes, int ranks) {
  if (axes.empty() || axes.size() > halo_axis_limit)
    refuse("a field has 1 to ", halo_axis_limit, " axes, not ", axes.size());
  Lengths grid;
  for (const HaloAxis& axis : axes) {
    if (axis.ranks < 1) refuse("axis ", grid.size(), " is split over ", axis.ranks, " ranks, and needs at least 1");
    if (!is_known(axis.boundary)) refuse("the boundary of axis ", grid.size(), " is not one of Boundary");
    grid.push_back(static_cast<std::size_t>(axis.ranks));
  }
  if (const auto places = std::accumulate(grid.begin(), grid.end(), std::size_t{1}, times);
      std::cmp_not_equal(places, ranks)) {
    refuse("the grid ", tuple_text(grid), " has places for ", places, " ranks, and the communicator has ", ranks);
  }
  if (std::ranges::all_of(axes, [](const HaloAxis& axis) { return axis.width == 0; }))
    refuse("the width is 0 on every axis, so the plan would exchange nothing");
}

}  // namespace

std::size_t extent_bytes(const FieldLayout& layout) {
  if (std::ranges::count(layout.shape, 0) != 0) return 0;
  std::size_t elements = 1;
  for (std::size_t axis = 0; axis < layout.shape.size(); ++axis)
    elements += times(layout.shape[axis] - 1, layout.strides[axis]);
  return times(elements, layout.element_bytes);
}

FieldLayout complete_layout(const std::string& name, FieldLayout layout, std::size_t axes) {
  if (!is_known(layout.type)) refuse(name, " has no valid data type");
  if (layout.element_bytes == 0) layout.element_bytes = size_of(layout.type);
  if (layout.element_bytes % size_of(layout.type) != 0) {
    refuse(name, " has elements of ", layout.element_bytes, " bytes, which is no whole number of ",
           to_string(layout.type));
  }
  if (layout.shape.size() != axes)
    refuse(name, " has shape ", tuple_text(layout.shape), ", and the grid has ", axes, " axes");
  if (layout.strides.empty()) {
    layout.strides.assign(axes, 1);
    for (std::size_t axis = axes - 1; axis > 0; --axis)
      layout.strides[axis - 1] = times(layout.strides[axis], layout.shape[axis]);
  }
  const std::string geometry =
      text(name, " has shape ", tuple_text(layout.shape), " and strides ", tuple_text(layout.strides));
  if (layout.strides.size() != axes) refuse(geometry);
  if (extent_bytes(layout) > byte_limit || std::ranges::max(layout.shape) > byte_limit)
    refuse(geometry, ", over the limit of ", byte_limit, " bytes");
  if (extent_bytes(layout) != 0 && may_overlap(layout)) refuse(geometry, ", so its elements may overlap");
  return layout;
}

HaloRequest HaloRequest::checked(int ranks) const {
  if (fields.empty() || fields.size() > halo_field_limit)
    refuse("a plan has 1 to ", halo_field_limit, " fields, not ", fields.size());
  if (!accepts(Operation::halo_exchange, options.algorithm))
    refuse("it has no algorithm ", to_string(options.algorithm));
  if (options.max_blocks < 0) refuse("max_blocks is ", options.max_blocks, ", and cannot be negative");
  check_axes(axes, ranks);

  HaloRequest complete = *this;
  for (std::size_t index = 0; index < fields.size(); ++index) {
    const FieldLayout& field = complete.fields[index] = complete_layout(field_name(index), fields[index], axes.size());
    for (std::size_t axis = 0; axis < axes.size(); ++axis) {
      if (axes[axis].width > field.shape[axis] / 3) {
        refuse("on axis ", axis, " the halo is ", axes[axis].width, " wide, and so wider than the interior of ",
               field_name(index), ", whose length with both halos is ", field.shape[axis]);
      }
    }
  }
  return complete;
}

std::vector<std::string> HaloRequest::common_part() const {
  std::vector<std::string> lines{
      text(fields.size(), " fields of ", axes.size(), " axes"), options.corners ? "corners" : "no corners",
      text("the algorithm ", to_string(options.algorithm)), text("max_blocks ", options.max_blocks)};
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    lines.push_back(text("axis ", axis, " over ", axes[axis].ranks, " ranks with width ", axes[axis].width,
                         " and boundary ", to_string(axes[axis].boundary)));
  }
  for (std::size_t index = 0; index < fields.size(); ++index) {
    lines.push_back(text(field_name(index), " of ", to_string(fields[index].type), " in elements of ",
                         fields[index].element_bytes, " bytes"));
  }
  return lines;
}

std::string HaloRequest::encode() const {
  std::string bytes = pack(options.corners, options.algorithm, options.max_blocks, axes.size(), fields.size());
  for (const HaloAxis& axis : axes) bytes += pack(axis.ranks, axis.width, axis.boundary);
  for (const FieldLayout& field : fields) {
    bytes += pack(field.type, field.element_bytes);
    for (std::size_t axis = 0; axis < axes.size(); ++axis) bytes += pack(field.shape[axis], field.strides[axis]);
  }
  return bytes;
}

HaloRequest HaloRequest::decode(std::string_view bytes) {
  bootstrap::Reader in(bytes);
  HaloRequest request{{}, {}, {in.get<bool>(), in.get<Algorithm>(), in.get<int>()}};
  const auto axis_count = in.get<std::size_t>();
  const auto field_count = in.get<std::size_t>();
  while (request.axes.size() < axis_count)
    request.axes.push_back({in.get<int>(), in.get<std::size_t>(), in.get<Boundary>()});
  while (request.fields.size() < field_count) {
    FieldLayout& field = request.fields.emplace_back(FieldLayout{in.get<DataType>(), {}, {}, in.get<std::size_t>()});
    while (field.shape.size() < axis_count) {
      field.shape.push_back(in.get<std::size_t>());
      field.strides.push_back(in.get<std::size_t>());
    }
  }
  return request;
}

}  // namespace peerheap::ops
