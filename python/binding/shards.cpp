#include "shards.hpp"

#include "view.hpp"

namespace peerheap::python {

dlpack::Tensor row_of(const Operation& call, const Array& array) {
  dlpack::Tensor row = array.tensor();
  if (row.ndim == 0) refuse(call.name(), array.name(), " must have an axis");
  --row.ndim;
  ++row.shape;
  if (row.strides != nullptr) ++row.strides;
  if (!array.geometry().empty() && !Geometry(row).dense()) {
    refuse(call.name(), array.name(), " has strides ", tuple_text(array.geometry().strides()),
           ", and axis 0 must be its outermost; pass a contiguous copy");
  }
  return row;
}

std::vector<std::size_t> shard_lengths(const Operation& call, nb::handle sizes, std::size_t total) {
  const std::size_t ranks = call.ranks();
  std::vector<std::size_t> lengths;
  if (sizes.is_none()) {
    for (std::size_t rank = 0; rank < ranks; ++rank) lengths.push_back(ops::even_share(total, ranks, rank));
    return lengths;
  }
  if (!nb::isinstance<nb::sequence>(sizes)) refuse_type(call.name(), "sizes", sizes, "a sequence of integers");
  if (nb::len(sizes) != ranks)
    refuse(call.name(), "sizes has ", nb::len(sizes), " entries, and must have one for each of ", ranks, " ranks");
  std::size_t sum = 0;
  for (std::size_t rank = 0; rank < ranks; ++rank)
    sum += std::min(lengths.emplace_back(call.integer<std::size_t>("a size", sizes[rank])), total + 1);
  if (sum != total) refuse(call.name(), "sizes is ", nb::repr(sizes).c_str(), ", and must add up to ", total);
  return lengths;
}

Sharded Sharded::check(const Operation& call, const Array& shard, const Array& whole, nb::handle sizes) {
  const dlpack::Tensor row = row_of(call, whole);
  const auto total = static_cast<std::size_t>(whole.tensor().shape[0]);
  if (sizes.is_none() && total % call.ranks() != 0)
    refuse(call.name(), whole.name(), " has ", total, " rows, which do not divide among ", call.ranks(), " ranks");
  std::vector<std::size_t> counts = shard_lengths(call, sizes, total);

  const bool stacked = shard.tensor().ndim == row.ndim;
  dlpack::Tensor own_row = stacked ? shard.tensor() : row_of(call, shard);
  const auto own_rows = stacked ? 1 : static_cast<std::size_t>(shard.tensor().shape[0]);
  if (own_rows != counts[call.self()] || !std::ranges::equal(Geometry(own_row).shape(), Geometry(row).shape())) {
    refuse(call.name(), shard.name(), " has shape ", tuple_text(shard.geometry().shape()), ", but ", whole.name(),
           " has shape ", tuple_text(whole.geometry().shape()), ", and this rank's part is ", counts[call.self()],
           " of its ", total, " rows");
  }
  if (shard.geometry().empty()) own_row.strides = row.strides;
  check_alike(call.name(), shard.name(), own_row, whole.name(), row);

  const std::size_t elements = total == 0 ? 0 : whole.elements().count() / total;
  for (std::size_t& count : counts) count *= elements;
  // A rank may stack the shards where another joins them, and both then have the same axes after those of the ranks.
  const std::uint32_t order = whole.geometry().empty() ? 0 : Geometry(row).layout();
  dlpack::Tensor joined = whole.tensor();
  std::vector<std::int64_t> shape(joined.shape, joined.shape + joined.ndim);
  if (shape.size() > 1 && total == call.ranks() && sizes.is_none()) {
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  joined.ndim = static_cast<std::int32_t>(shape.size());
  joined.shape = shape.data();
  joined.strides = nullptr;
  return {std::move(counts), elements, order != 0 ? order : Geometry(joined).layout_or_shape()};
}

}  // namespace peerheap::python
