#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "dlpack.hpp"

namespace peerheap::python {

/// A Python object that does nothing but keep memory mapped.
nanobind::capsule keeper(std::shared_ptr<const void> owner);

/// An array in symmetric memory, which it keeps mapped. It stands behind a peerheap.Buffer.
class View {
 public:
  enum class Lies : std::uint8_t { on_own_gpu, on_another_gpu, on_host };

  /// Copies the tensor's shape and strides.
  View(const dlpack::Tensor& tensor, std::shared_ptr<const void> owner, Lies lies);

  [[nodiscard]] const dlpack::Tensor& tensor() const { return state_->tensor; }

  static void bind(nanobind::module_& module);

 private:
  /// Holds no Python object, so that a consumer may drop it on any thread, and after the interpreter has ended.
  struct State {
    dlpack::Tensor tensor;
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    std::shared_ptr<const void> owner;
    Lies lies;
  };

  template <class Managed>
  [[nodiscard]] nanobind::object capsule(bool as_cpu) const;

  std::shared_ptr<const State> state_;
};

}  // namespace peerheap::python
