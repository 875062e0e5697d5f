#include "capi/call.hpp"

namespace peerheap::capi {
namespace {

std::vector<std::size_t> per_axis(const std::size_t* values, std::size_t axes) {
  return values != nullptr ? std::vector(values, values + axes) : std::vector<std::size_t>();
}

peerheap_status run_plan(const Call& call, void (Halo::*step)(const HaloFields&, StreamRef), peerheap_halo* halo,
                         const peerheap_field* fields, peerheap_stream stream) {
  return call.run([&] {
    auto& [plan, arrays] = call.need(halo, "halo");
    const auto given = call.need(fields, arrays.size(), "fields");
    for (std::size_t index = 0; index < arrays.size(); ++index)
      arrays[index] = {given[index].data, given[index].count, arrays[index].type()};
    (plan.*step)(arrays, stream_of(stream));
  });
}

}  // namespace

extern "C" {

peerheap_status peerheap_halo_create(peerheap_comm* comm, const peerheap_field_layout* fields, size_t field_count,
                                     const peerheap_halo_axis* axes, size_t axis_count,
                                     const peerheap_halo_options* options, peerheap_halo** halo) {
  const Call call(__func__);
  return call.give(halo, [&] {
    std::vector<HaloAxis> grid;
    for (const peerheap_halo_axis& axis : call.need(axes, axis_count, "axes"))
      grid.push_back({axis.ranks != 0 ? axis.ranks : 1, axis.width, enum_of<Boundary>(axis.boundary)});
    std::vector<FieldLayout> layouts;
    std::vector<ArrayRef> arrays;
    for (const peerheap_field_layout& field : call.need(fields, field_count, "fields")) {
      layouts.push_back({enum_of<DataType>(field.dtype), per_axis(field.shape, axis_count),
                         per_axis(field.strides, axis_count), field.element_bytes});
      arrays.emplace_back(nullptr, 0, layouts.back().type);
    }
    const peerheap_halo_options given = or_default(options);
    const HaloOptions chosen{given.corners, enum_of<Algorithm>(given.algorithm), given.max_blocks};
    return new peerheap_halo{Halo(call.communicator(comm), layouts, grid, chosen), std::move(arrays)};
  });
}

peerheap_status peerheap_halo_exchange(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream) {
  return run_plan(Call(__func__), &Halo::exchange, halo, fields, stream);
}

peerheap_status peerheap_halo_begin(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream) {
  return run_plan(Call(__func__), &Halo::begin, halo, fields, stream);
}

peerheap_status peerheap_halo_end(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream) {
  return run_plan(Call(__func__), &Halo::end, halo, fields, stream);
}

peerheap_status peerheap_halo_reverse(peerheap_halo* halo, const peerheap_field* fields, peerheap_stream stream) {
  return run_plan(Call(__func__), &Halo::reverse, halo, fields, stream);
}

void peerheap_halo_destroy(peerheap_halo* halo) { delete halo; }
}

}  // namespace peerheap::capi
