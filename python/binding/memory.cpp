// Symmetric buffers, and views of their copies on other ranks.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "array.hpp"
#include "base/sizes.hpp"
#include "dtype.hpp"
#include "peerheap/nccl.hpp"
#include "rank.hpp"
#include "view.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;

View::Lies place_of_copy(const Communicator& comm, int owner) {
  if (!comm.gpu() || comm.memory() == Memory::pinned) return View::Lies::on_host;
  const bool one_gpu = detail::context_of(comm).topology().link == peerheap::Link::same_gpu;
  return one_gpu || owner == comm.rank() ? View::Lies::on_own_gpu : View::Lies::on_another_gpu;
}

/// Saturates just above the limit, for the heap to refuse on all ranks.
std::size_t count_of(std::span<const std::int64_t> shape) {
  std::size_t count = 1;
  for (const std::int64_t length : shape) {
    if (length < 0) refuse("empty", "shape ", tuple_text(shape), " has a negative length");
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(length, 1), &count) || count > byte_limit)
      count = byte_limit + 1;
  }
  const bool has_no_elements = std::ranges::count(shape, 0) != 0;
  return has_no_elements && count <= byte_limit ? 0 : count;
}

View empty(Rank& rank, const std::vector<nb::handle>& lengths, std::string_view dtype) {
  const auto gpu = rank.gpu();
  dlpack::Tensor tensor{.device = {gpu ? dlpack::cuda : dlpack::cpu, gpu.value_or(0)}, .dtype = {}};
  std::vector<std::int64_t> shape;
  const std::size_t count = rank.check_for_all("empty", [&] {
    for (const nb::handle length : lengths) shape.push_back(to_integer<std::int64_t>("empty", "shape", length));
    if (shape.size() > 64) refuse("empty", "shape has ", shape.size(), " axes, over the limit of 64");
    tensor.dtype = dtype_named("empty", dtype);
    return count_of(shape);
  });
  tensor.ndim = static_cast<std::int32_t>(shape.size());
  tensor.shape = shape.data();

  std::shared_ptr<const detail::Allocation> allocation;
  View::Lies lies{};
  rank.use("empty", [&](Communicator& comm) {
    lies = place_of_copy(comm, comm.rank());
    allocation = detail::context_of(comm).allocate("empty", count, item_bytes(tensor.dtype),
                                                   text(tuple_text(shape), " elements of ", dtype));
  });
  tensor.data = allocation->own;
  return {tensor, allocation, lies};
}

/// Where all ranks' copies of a symmetric array lie.
struct Copies {
  Copies(const char* operation, const Communicator& comm, const Array& array) : own(array.data()) {
    const auto extent = array.extent();
    if (extent.empty()) return;
    const auto place = detail::context_of(comm).heap().find(operation, "x", extent.data(), extent.size(), &owner);
    if (!place) refuse(operation, "x must lie in a symmetric buffer of this communicator");
    stride = static_cast<std::ptrdiff_t>(place->stride);
    rank = place->owner;
    in_window = place->address + (own - extent.data());
  }

  /// By local rank. A tensor keeps the address that PyTorch or NCCL knows, so that a kernel never reaches it through
  /// two.
  [[nodiscard]] std::byte* of(int wanted) const {
    return stride == 0 || wanted == rank ? own : in_window + ((wanted - rank) * stride);
  }

  std::byte* own;
  std::byte* in_window = nullptr;
  std::ptrdiff_t stride = 0;
  int rank = 0;
  std::shared_ptr<const void> owner;
};

View peer(Rank& rank, nb::handle x, nb::handle wanted) {
  const int number = to_integer("peer", "rank", wanted);
  const Array array({"peer", rank.gpu()}, "x", x, Use::address);
  const auto comm = rank.open("peer");
  if (number < 0 || number >= comm->size())
    refuse("peer", "rank ", number, " is out of range for ", comm->size(), " ranks");
  const bootstrap::RankMap& rank_map = detail::context_of(*comm).rank_map();
  if (!rank_map.is_local(number))
    refuse("peer", "rank ", number, " is on another machine, whose memory only collectives and messages reach");
  const Copies copies("peer", *comm, array);
  dlpack::Tensor tensor = array.tensor();
  tensor.data = copies.of(rank_map.local_rank_of(number));
  tensor.byte_offset = 0;
  return {tensor, copies.owner, place_of_copy(*comm, number)};
}

std::pair<std::vector<std::int64_t>, nb::capsule> peer_offsets(Rank& rank, nb::handle x) {
  const Array array({"peer_offsets", rank.gpu()}, "x", x, Use::address);
  const auto comm = rank.open("peer_offsets");
  detail::check_one_machine("peer_offsets", comm->machines() > 1);
  const Copies copies("peer_offsets", *comm, array);
  std::vector<std::int64_t> offsets(static_cast<std::size_t>(comm->size()));
  for (std::size_t peer = 0; peer < offsets.size(); ++peer) {
    offsets[peer] = static_cast<std::int64_t>(bytes_between(copies.own, copies.of(static_cast<int>(peer))));
  }
  return {offsets, keeper(copies.owner)};
}

std::pair<std::uintptr_t, std::size_t> window_of(Rank& rank, nb::handle x) {
  const Array array({"nccl_window", rank.gpu()}, "x", x, Use::address);
  const auto [window, offset] = nccl_window(*rank.open("nccl_window"), array.data());
  return {reinterpret_cast<std::uintptr_t>(window), offset};
}

void rendezvous(Rank& rank, nb::handle x) {
  const Array array = rank.check_for_all("rendezvous", [&] {
    Array given({"rendezvous", rank.gpu()}, "x", x, Use::address);
    if (given.extent().empty()) refuse("rendezvous", "x is empty, and so lies in no block of a pool");
    return given;
  });
  const auto extent = array.extent();
  rank.use("rendezvous",
           [&](Communicator& comm) { detail::context_of(comm).rendezvous(extent.data(), extent.size()); });
}

}  // namespace

void bind_memory(RankClass& rank) {
  rank.def("empty", &empty, "shape"_a, "dtype"_a)
      .def("peer", &peer, "x"_a.none(), "rank"_a.none())
      .def("peer_offsets", &peer_offsets, "x"_a.none())
      .def("nccl_window", &window_of, "x"_a.none())
      .def("nccl_comm",
           [](const Rank& self) { return reinterpret_cast<std::uintptr_t>(nccl_comm(*self.open("nccl_comm"))); })
      .def("rendezvous", &rendezvous, "x"_a.none());
}

}  // namespace peerheap::python
