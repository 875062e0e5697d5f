// Peer access and the gathers, for one process that drives many GPUs. They belong to no communicator.
#include <nanobind/stl/vector.h>

#include <deque>

#include "operation.hpp"
#include "peerheap/peer_access.hpp"
#include "peerheap/to_one_device.hpp"
#include "view.hpp"

namespace peerheap::python {
namespace {

using namespace nb::literals;
using Objects = std::vector<nb::handle>;
using StreamHandles = std::vector<std::uintptr_t>;

/// The arrays of one call. The package has given each two axes.
class Matrices {
 public:
  Matrices(const char* operation, const Objects& inputs, const Objects& outputs, const StreamHandles& handles)
      : site_{operation, {}, {}, true} {
    for (const nb::handle input : inputs) {
      const MatrixRef it = add("an input", input, Use::address);
      from.push_back({it.data, it.device, it.type, it.rows, it.columns, it.pitch});
    }
    for (const nb::handle output : outputs) to.push_back(add("an output", output, Use::update));
    for (const std::uintptr_t handle : handles) streams.push_back(to_stream(handle));
  }

  std::vector<ConstMatrixRef> from;
  std::vector<MatrixRef> to;
  std::vector<StreamRef> streams;

 private:
  MatrixRef add(const char* name, nb::handle value, Use use) {
    const Array& array = arrays_.emplace_back(site_, name, value, use);
    const dlpack::Tensor& tensor = array.tensor();
    const std::vector<std::int64_t> strides = array.geometry().strides();
    if (tensor.ndim != 2 || (!array.geometry().empty() && ((tensor.shape[1] > 1 && strides[1] != 1) ||
                                                           (tensor.shape[0] > 1 && strides[0] < tensor.shape[1])))) {
      refuse(site_.operation, name, " has shape ", tuple_text(array.geometry().shape()), " and strides ",
             tuple_text(strides), ", and must have two axes, with rows of adjacent elements; pass a contiguous copy");
    }
    const DataType type = data_type_for(tensor.dtype);
    const std::size_t scale = item_bytes(tensor.dtype) / size_of(type);
    const bool on_cpu = tensor.device.device_type == dlpack::cpu || tensor.device.device_type == dlpack::cuda_host;
    return {array.data(),
            on_cpu ? cpu_device : tensor.device.device_id,
            type,
            static_cast<std::size_t>(tensor.shape[0]),
            static_cast<std::size_t>(tensor.shape[1]) * scale,
            static_cast<std::size_t>(std::max(strides[0], tensor.shape[1])) * scale};
  }

  CallSite site_;
  std::deque<Array> arrays_;
};

bool enable_for_pair(nb::handle device, nb::handle peer) {
  const int from = to_integer("enable_peer_access", "device", device);
  const int to = to_integer("enable_peer_access", "peer", peer);
  bool reached = false;
  run_without_gil([&] { reached = enable_peer_access(from, to); });
  return reached;
}

bool enable_for_array(nb::handle device, nb::handle x) {
  const int from = to_integer("enable_peer_access", "device", device);
  const Array array({"enable_peer_access", {}, {}, true}, "peer", x, Use::address);
  const std::span<std::byte> range = array.extent();
  bool reached = false;
  run_without_gil([&] { reached = enable_peer_access(from, range.data(), range.size()); });
  return reached;
}

}  // namespace

void bind_devices(nb::module_& module) {
  module.def("enable_for_pair", &enable_for_pair, "device"_a.none(), "peer"_a.none())
      .def("enable_for_array", &enable_for_array, "device"_a.none(), "x"_a.none())
      .def(
          "all_to_one_device",
          [](const Objects& inputs, const Objects& outputs, const StreamHandles& streams) {
            const Matrices all("all_to_one_device", inputs, outputs, streams);
            run_without_gil([&] { all_to_one_device(all.from, all.to, all.streams); });
          },
          "inputs"_a, "outputs"_a, "streams"_a)
      .def(
          "merge_pooled_embeddings",
          [](const Objects& inputs, nb::handle output, int cat_dim, const StreamHandles& streams) {
            const Matrices all("merge_pooled_embeddings", inputs, {output}, streams);
            const MatrixRef& whole = all.to.front();
            run_without_gil([&] {
              merge_pooled_embeddings(all.from, cat_dim == 0 ? whole.columns : whole.rows, whole, cat_dim, all.streams);
            });
          },
          "inputs"_a, "output"_a, "cat_dim"_a, "streams"_a)
      .def(
          "sum_reduce_to_one",
          [](const Objects& inputs, nb::handle output, const StreamHandles& streams) {
            const Matrices all("sum_reduce_to_one", inputs, {output}, streams);
            run_without_gil([&] { sum_reduce_to_one(all.from, all.to.front(), all.streams); });
          },
          "inputs"_a, "output"_a, "streams"_a);
}

}  // namespace peerheap::python
