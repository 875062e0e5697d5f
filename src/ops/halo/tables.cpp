#include "ops/halo/tables.hpp"

#include <algorithm>
#include <tuple>

#include "base/data_types.hpp"
#include "base/sizes.hpp"

namespace peerheap::ops {
namespace {

using kernel::Box;
using kernel::Divisor;
using kernel::FaceTask;
using kernel::SumTask;

class Builder {
 public:
  Builder(HaloTables& tables, const HaloGrid& grid, const bootstrap::RankMap& rank_map,
          const BufferLayout& buffer_layout, const HaloArrays& arrays)
      : tables_(tables),
        grid_(grid),
        rank_map_(rank_map),
        rank_(rank_map.rank()),
        buffer_layout_(buffer_layout),
        arrays_(arrays) {}

  void add_faces() {
    const RemoteFaces remote_faces(buffer_layout_, rank_map_);
    for (std::size_t index = 0; index < buffer_layout_.faces.size(); ++index) {
      const PlacedFace& placed = buffer_layout_.faces[index];
      const Face& face = placed.face;
      const auto& place = remote_faces.place(index);
      const auto [edge_array, edge] = in_array(face.field, face.edge);
      const auto [halo_array, halo] = in_array(face.field, face.halo);
      const Slot& remote = place ? placed.local : placed.remote;
      FaceTask whole{.edge = edge,
                     .halo = halo,
                     .remote = remote.offset,
                     .local = placed.local.offset,
                     .begin = 0,
                     .end = static_cast<std::uint32_t>(face.bytes),
                     .remote_flag = static_cast<std::uint16_t>(remote.first_flag),
                     .local_flag = static_cast<std::uint16_t>(placed.local.first_flag),
                     .peer = static_cast<std::int8_t>(face.peer ? local_rank_for(*face.peer) : FaceTask::nobody),
                     .edge_array = edge_array,
                     .halo_array = halo_array};
      if (!place) {
        add_parts(tables_.faces, whole, placed.part);
        if (remote_faces.bytes() != 0) {
          add_parts(tables_.reversed, whole, placed.part);
          add_parts(tables_.intra_node, whole, placed.part);
        }
        continue;
      }
      Box arrived = in_stream(face, face.edge);
      arrived.origin += place->in;  // a multiple of every unit
      FaceTask forward = whole;
      FaceTask reverse = whole;
      forward.edge = reverse.halo = arrived;
      forward.edge_array = reverse.halo_array = halo_field_limit;
      add_parts(tables_.faces, forward, placed.part);
      add_parts(tables_.inter_node, forward, placed.part);
      add_parts(tables_.reversed, reverse, placed.part);
      whole.remote = place->out;
      add_parts(tables_.packed, whole, 16 * kib);
    }
    for (std::vector<FaceTask>* table : {&tables_.faces, &tables_.reversed, &tables_.intra_node}) {
      // Opposite faces have the same shape, so this brings their parts together in pairs: see ThreadSubgroup.
      std::ranges::stable_sort(*table, {}, [](const FaceTask& task) {
        return std::tuple(task.edge_array, task.edge.outer_stride, task.edge.run.value, task.begin);
      });
      longest_first(*table);
    }
  }

  void add_sums() {
    std::vector<SumTask> whole;
    std::size_t total = 0;
    for (std::size_t field = 0; field < grid_.request(rank_).fields.size(); ++field) {
      if (!is_basic_type(layout(field).type)) continue;
      for (const Region& piece : grid_.pieces(rank_, field)) {
        if (const auto task = sum_for(field, piece)) total += whole.emplace_back(*task).end;
      }
    }
    for (SumTask task : whole) {
      const std::size_t bytes = task.end;
      const std::size_t part = BufferLayout::part_of(bytes, total, buffer_layout_.subgroups);
      for (std::size_t begin = 0; begin < bytes; begin += part) {
        task.begin = static_cast<std::uint32_t>(begin);
        task.end = static_cast<std::uint32_t>(std::min(begin + part, bytes));
        tables_.sums.push_back(task);
      }
    }
    longest_first(tables_.sums);
  }

 private:
  static void add_parts(std::vector<FaceTask>& table, FaceTask task, std::size_t part) {
    const std::size_t bytes = task.end;
    for (std::size_t begin = 0; begin < bytes; begin += part, ++task.remote_flag, ++task.local_flag) {
      task.begin = static_cast<std::uint32_t>(begin);
      task.end = static_cast<std::uint32_t>(std::min(begin + part, bytes));
      table.push_back(task);
    }
  }

  /// This rank itself stands in for one on another machine.
  [[nodiscard]] int local_rank_for(int peer) const {
    return rank_map_.local_rank_of(rank_map_.is_local(peer) ? peer : rank_);
  }

  /// Subgroups take tasks in turn, so those that get a second get a short one.
  template <class Task>
  static void longest_first(std::vector<Task>& tasks) {
    std::ranges::stable_sort(tasks, std::greater(), [](const Task& task) { return task.end - task.begin; });
  }

  [[nodiscard]] const FieldLayout& layout(std::size_t field) const { return grid_.request(rank_).fields[field]; }

  std::optional<SumTask> sum_for(std::size_t field, const Region& piece) {
    const std::size_t first = tables_.addends.size();
    std::uint32_t units = kernel::item_bytes;
    for (const PlacedFace& placed : buffer_layout_.faces) {
      const Face& face = placed.face;
      if (face.field != field || !face.peer || !face.edge.contains(piece)) continue;
      tables_.addends.push_back({in_stream(face, piece), placed.local.offset, local_rank_for(*face.peer)});
      units |= tables_.addends.back().cells.unit;
    }
    if (tables_.addends.size() == first) return std::nullopt;

    auto [array, cells] = in_array(field, piece);
    // Packets are read one at a time, so a step must be contiguous in every face.
    if (buffer_layout_.sends_packets()) cells.unit = static_cast<std::uint32_t>(lowest_bit(units | cells.unit)) & 0x1FU;
    return SumTask{.cells = cells,
                   .begin = 0,
                   .end = static_cast<std::uint32_t>(piece.count() * layout(field).element_bytes),
                   .first_addend = static_cast<std::uint32_t>(first),
                   .addends = static_cast<std::uint16_t>(tables_.addends.size() - first),
                   .array = array,
                   .type = layout(field).type,
                   .step = static_cast<std::uint8_t>(buffer_layout_.sends_packets() ? cells.unit : kernel::item_bytes)};
  }

  std::pair<std::uint8_t, Box> in_array(std::size_t field, Region region) {
    const std::size_t array = arrays_.rows_apart ? std::exchange(region.start.front(), 0) : field;
    return {static_cast<std::uint8_t>(array), box(field, region, arrays_.layouts[array].strides)};
  }

  /// Where a piece of an edge lies in its face's stream.
  Box in_stream(const Face& face, Region piece) {
    Lengths strides(piece.start.size());
    std::size_t stride = 1;
    for (const std::size_t axis : grid_.axis_order(face.field)) {
      piece.start[axis] -= face.edge.start[axis];
      strides[axis] = std::exchange(stride, stride * face.edge.lengths[axis]);
    }
    return box(face.field, piece, strides);
  }

  Box box(std::size_t field, const Region& region, const Lengths& strides) {
    struct Axis {
      std::size_t length;
      std::size_t stride;
    };
    const std::size_t element = layout(field).element_bytes;
    std::vector<Axis> merged{{element, 1}};
    std::size_t origin = 0;
    for (const std::size_t axis : grid_.axis_order(field)) {
      const Axis next{region.lengths[axis], strides[axis] * element};
      origin += region.start[axis] * next.stride;
      if (next.stride == merged.back().length * merged.back().stride) {
        merged.back().length *= next.length;
      } else if (next.length != 1) {
        merged.push_back(next);
      }
    }

    const std::size_t first_level = tables_.levels.size();
    std::size_t bits = kernel::item_bytes | origin | merged.front().length;
    for (std::size_t i = 1; i < merged.size(); ++i) {
      bits |= merged[i].stride;
      if (i + 1 < merged.size()) tables_.levels.push_back({Divisor::of(merged[i].length), merged[i].stride});
    }
    const bool starts_rows = merged.size() > 1 && merged[0].length < kernel::item_bytes && merged[1].stride != 0 &&
                             2 * (origin % merged[1].stride) < merged[1].stride;
    return {.origin = origin,
            .outer_stride = merged.size() == 1 ? 0 : merged.back().stride,
            .run = Divisor::of(merged.front().length),
            .unit = static_cast<std::uint32_t>(lowest_bit(bits)) & 0x1FU,
            .depth = static_cast<std::uint32_t>(tables_.levels.size() - first_level) & 0x7U,
            .ahead = starts_rows ? 1U : 0U,
            .levels = static_cast<std::uint32_t>(first_level) & 0x7FFFFFU};
  }

  HaloTables& tables_;
  const HaloGrid& grid_;
  const bootstrap::RankMap& rank_map_;
  int rank_;
  const BufferLayout& buffer_layout_;
  const HaloArrays& arrays_;
};

}  // namespace

HaloTables::HaloTables(const HaloGrid& grid, const bootstrap::RankMap& rank_map, const BufferLayout& buffer_layout,
                       const HaloArrays& arrays) {
  Builder builder(*this, grid, rank_map, buffer_layout, arrays);
  builder.add_faces();
  builder.add_sums();
}

std::size_t HaloTables::unit() const {
  std::size_t bits = kernel::item_bytes;
  for (const FaceTask& task : faces) bits |= task.edge.unit | task.halo.unit;
  return lowest_bit(bits);
}

}  // namespace peerheap::ops
