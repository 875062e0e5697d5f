#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "dlpack.hpp"
#include "geometry.hpp"
#include "peerheap/array_ref.hpp"

namespace peerheap::python {

/// The call that an array is an argument of.
struct CallSite {
  const char* operation;
  std::optional<int> gpu;
  std::optional<std::uintptr_t> stream{};  // for the array's framework to order behind its own work
  bool any_device = false;                 // for a call that belongs to no communicator
};

enum class Use : std::uint8_t {
  address,  ///< any strides
  read,     ///< dense
  write,    ///< dense and writable
  update,   ///< writable, with any strides
};

/// Throws InvalidArgument unless the two have the same dtype, shape and order in memory.
void check_alike(const char* operation, const char* name, const dlpack::Tensor& tensor, const char* other_name,
                 const dlpack::Tensor& other);

/// Any DLPack array, borrowed for one call. Making and destroying one need the GIL.
class Array {
 public:
  /// Throws TypeError or InvalidArgument, naming the argument.
  Array(const CallSite& site, const char* name, nanobind::handle array, Use use);

  [[nodiscard]] const char* name() const { return name_; }
  [[nodiscard]] const dlpack::Tensor& tensor() const { return *tensor_; }
  [[nodiscard]] Geometry geometry() const { return Geometry(*tensor_); }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(tensor_->data) + tensor_->byte_offset; }

  /// The elements of a dense array, as they lie in memory.
  [[nodiscard]] ArrayRef elements() const;

  /// The bytes from the lowest element to the highest.
  [[nodiscard]] std::span<std::byte> extent() const;

  void check_reducible() const;
  void check_basic() const;
  void check_row_major() const;
  void check_shape(const std::vector<std::int64_t>& wanted) const;

  void check_like(const Array& other) const;

 private:
  bool borrow_directly(nanobind::handle array);
  void borrow_capsule(const CallSite& site, nanobind::handle array);
  void check_device(std::optional<int> gpu) const;

  struct Deleter {
    void operator()(dlpack::ManagedVersioned* managed) const {
      if (managed->deleter != nullptr) managed->deleter(managed);
    }
  };

  const char* operation_;
  const char* name_;
  std::unique_ptr<dlpack::ManagedVersioned, Deleter> managed_;
  nanobind::object holder_;
  const dlpack::Tensor* tensor_ = nullptr;
  std::uint64_t flags_ = 0;
};

}  // namespace peerheap::python
