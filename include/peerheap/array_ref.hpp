#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "peerheap/data_type.hpp"

namespace peerheap {
namespace detail {

template <class Void>
class ArrayRef {
 public:
  ArrayRef() noexcept = default;
  ArrayRef(Void* data, std::size_t count, DataType type) noexcept : data_(data), count_(count), type_(type) {}

  template <class T>
    requires std::is_trivially_copyable_v<T> && std::is_convertible_v<T*, Void*>
  ArrayRef(T* data, std::size_t count) noexcept
      : ArrayRef(data, scaled(count, sizeof(T) / size_of(data_type_of<T>)), data_type_of<T>) {
    scale_ = sizeof(T) / size_of(data_type_of<T>);
    if (type_ == DataType::byte) number_type_ = AllTypes::find<std::remove_cv_t<T>>();
  }

  template <class Range>
    requires requires(Range& range) {
      static_cast<Void*>(range.data());
      range.size();
    }
  ArrayRef(Range&& range) noexcept  // NOLINT(bugprone-forwarding-reference-overload): an ArrayRef has no size()
      : ArrayRef(range.data(), range.size()) {}

  template <class Other>
    requires std::is_convertible_v<Other*, Void*>
  ArrayRef(const ArrayRef<Other>& other) noexcept : ArrayRef(other.data(), other.count(), other.type()) {
    scale_ = scale_of(other);
    if (type_ == DataType::byte) number_type_ = as_numbers(other).type();
  }

  [[nodiscard]] Void* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t count() const noexcept { return count_; }
  [[nodiscard]] DataType type() const noexcept { return type_; }

 private:
  /// For the library: how many of `count()` make one of the caller's elements. See `data_type_of`.
  friend std::size_t scale_of(const ArrayRef& array) noexcept { return array.scale_; }

  /// For the library's reductions: bytes that were given as numbers, with the type of those.
  friend ArrayRef as_numbers(const ArrayRef& array) noexcept {
    return array.number_type_ == DataType::byte
               ? array
               : ArrayRef(array.data_, array.count_ / array.scale_, array.number_type_);
  }

  // Saturates, so that the operation refuses a size that overflows.
  static std::size_t scaled(std::size_t count, std::size_t factor) noexcept {
    return count > SIZE_MAX / factor ? SIZE_MAX : count * factor;
  }

  Void* data_ = nullptr;
  std::size_t count_ = 0;
  std::size_t scale_ = 1;
  DataType type_ = DataType::byte;
  DataType number_type_ = DataType::byte;
};

}  // namespace detail

/// Borrows contiguous elements for one call. It is made implicitly from a `Buffer`, a `std::span` or a `std::vector`,
/// from `{pointer, count}`, or from `{void_pointer, count, DataType}`. Whether the memory is symmetric is found from
/// its address.
using ArrayRef = detail::ArrayRef<void>;
using ConstArrayRef = detail::ArrayRef<const void>;

}  // namespace peerheap
