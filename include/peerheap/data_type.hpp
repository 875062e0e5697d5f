#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

struct __half;         // NOLINT(bugprone-reserved-identifier): CUDA's names, declared so that no toolkit is needed
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)

namespace peerheap {

/// `byte` stands for every type that can be copied but not reduced.
enum class DataType : std::uint8_t { byte, float16, bfloat16, float32, float64, int32, int64 };

/// Storage for 16-bit floats in programs without CUDA. `__half` and `__nv_bfloat16` work as well.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

/// The name that NumPy and PyTorch use, such as "float32".
const char* to_string(DataType type) noexcept;

namespace detail {

template <DataType value, class T, class CudaType = T>
struct DataTypeRow {
  using Type = T;
  static constexpr DataType type = value;

  /// `long` and `long long` are one type here.
  template <class U>
  static constexpr bool stands_for =
      std::is_same_v<U, T> || std::is_same_v<U, CudaType> ||
      (std::is_integral_v<U> && std::is_integral_v<T> && std::is_signed_v<U> == std::is_signed_v<T> &&
       sizeof(std::conditional_t<std::is_integral_v<U>, U, T>) == sizeof(T));
};

template <class... Rows>
struct DataTypeList {
  static constexpr std::size_t size_of(DataType type) noexcept {
    std::size_t bytes = 1;
    ((bytes = type == Rows::type ? sizeof(typename Rows::Type) : bytes), ...);
    return bytes;
  }

  template <class U>
  static constexpr DataType find() noexcept {
    DataType type = DataType::byte;
    ((type = Rows::template stands_for<U> ? Rows::type : type), ...);
    return type;
  }
};

/// The C++ type of each that can be reduced. The reducing kernels are compiled for these.
using DataTypes = DataTypeList<DataTypeRow<DataType::float16, Float16, __half>,
                               DataTypeRow<DataType::bfloat16, BFloat16, __nv_bfloat16>,
                               DataTypeRow<DataType::float32, float>, DataTypeRow<DataType::float64, double>,
                               DataTypeRow<DataType::int32, std::int32_t>, DataTypeRow<DataType::int64, std::int64_t>>;

}  // namespace detail

constexpr std::size_t size_of(DataType type) noexcept { return detail::DataTypes::size_of(type); }

template <class T>
inline constexpr DataType data_type_of = detail::DataTypes::find<std::remove_cv_t<T>>();

}  // namespace peerheap
