#include "view.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "dtype.hpp"
#include "geometry.hpp"

namespace peerheap::python {

namespace nb = nanobind;
using namespace nb::literals;

nb::capsule keeper(std::shared_ptr<const void> owner) {
  using Owner = decltype(owner);
  return {new Owner(std::move(owner)), [](void* held) noexcept { delete static_cast<Owner*>(held); }};
}

View::View(const dlpack::Tensor& tensor, std::shared_ptr<const void> owner, Lies lies) {
  const Geometry geometry(tensor);
  const auto shape = geometry.shape();
  auto state =
      std::make_shared<State>(State{tensor, {shape.begin(), shape.end()}, geometry.strides(), std::move(owner), lies});
  state->tensor.shape = state->shape.data();
  state->tensor.strides = state->strides.data();
  state_ = std::move(state);
}

template <class Managed>
nb::object View::capsule(bool as_cpu) const {
  struct Export : Managed {
    std::shared_ptr<const State> state;
  };
  auto made = std::make_unique<Export>();
  made->state = state_;
  made->tensor = state_->tensor;
  if (as_cpu) made->tensor.device = {dlpack::cpu, 0};
  made->deleter = [](Managed* self) { delete static_cast<Export*>(self); };

  // A consumer renames the capsule, and then the deleter is its own to call.
  PyObject* result = PyCapsule_New(static_cast<Managed*>(made.get()), Managed::capsule, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::capsule) == 0) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::capsule));
    unused->deleter(unused);
  });
  if (result == nullptr) throw nb::python_error();
  std::ignore = made.release();
  return nb::steal(result);
}

void View::bind(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def_prop_ro("address", [](const View& view) { return reinterpret_cast<std::uintptr_t>(view.tensor().data); })
      .def_prop_ro("shape", [](const View& view) { return view.state_->shape; })
      .def_prop_ro("strides", [](const View& view) { return view.state_->strides; })
      .def_prop_ro("dtype", [](const View& view) { return name_of(view.tensor().dtype); })
      .def_prop_ro("item_bytes", [](const View& view) { return item_bytes(view.tensor().dtype); })
      .def_prop_ro(
          "device",
          [](const View& view) { return std::pair(view.tensor().device.device_type, view.tensor().device.device_id); })
      .def_prop_ro("on_host", [](const View& view) { return view.state_->lies == Lies::on_host; })
      .def_prop_ro("on_own_gpu", [](const View& view) { return view.state_->lies == Lies::on_own_gpu; })
      .def(
          "capsule",
          [](const View& view, bool versioned, bool as_cpu) {
            return versioned ? view.capsule<dlpack::ManagedVersioned>(as_cpu) : view.capsule<dlpack::Managed>(as_cpu);
          },
          "versioned"_a, "as_cpu"_a);
}

}  // namespace peerheap::python
