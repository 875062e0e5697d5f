#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

struct __half;         // NOLINT(bugprone-reserved-identifier): CUDA's names, declared so that no toolkit is needed
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)
struct __nv_fp8_e4m3;  // NOLINT(bugprone-reserved-identifier)
struct __nv_fp8_e5m2;  // NOLINT(bugprone-reserved-identifier)

namespace peerheap {

/// `byte` stands for every type that can be copied but not reduced.
enum class DataType : std::uint8_t {
  byte,
  float16,
  bfloat16,
  float32,
  float64,
  int32,
  int64,
  int8,
  int16,
  uint8,
  uint16,
  uint32,
  uint64,
  float8_e4m3fn,
  float8_e5m2,
  complex64,
  complex128
};

/// Storage for 16-bit floats in programs without CUDA. `__half` and `__nv_bfloat16` work as well.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

/// The same for `__nv_fp8_e4m3` and `__nv_fp8_e5m2`.
struct Float8E4M3 {
  std::uint8_t bits;
};
struct Float8E5M2 {
  std::uint8_t bits;
};

/// The name that NumPy and PyTorch use, such as "float32".
const char* to_string(DataType type) noexcept;

namespace detail {

template <class T>
struct Complex {
  T real;
  T imaginary;
};

/// Such as `std::complex` and `cuda::std::complex`.
template <class U, class T>
concept IsLikeComplex = std::is_same_v<T, Complex<typename U::value_type>> && requires(U number) { number.imag(); };

template <class U, class T>
concept IsLikeInteger =
    std::is_integral_v<U> && std::is_integral_v<T> && !std::is_same_v<U, bool> && !std::is_same_v<U, char> &&
    std::is_signed_v<U> == std::is_signed_v<T> && sizeof(U) == sizeof(T);

template <DataType value, class T, class CudaType = T>
struct DataTypeRow {
  using Type = T;
  static constexpr DataType type = value;

  /// `long` and `long long` are one type here.
  template <class U>
  static constexpr bool stands_for =
      std::is_same_v<U, T> || std::is_same_v<U, CudaType> || IsLikeInteger<U, T> || IsLikeComplex<U, T>;
};

template <class... Rows>
struct DataTypeList {
  template <class... More>
  using With = DataTypeList<Rows..., More...>;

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

/// The types that have reducing kernels of their own, and that every operation which adds can take.
using BasicTypes = DataTypeList<DataTypeRow<DataType::float16, Float16, __half>,
                                DataTypeRow<DataType::bfloat16, BFloat16, __nv_bfloat16>,
                                DataTypeRow<DataType::float32, float>, DataTypeRow<DataType::float64, double>,
                                DataTypeRow<DataType::int32, std::int32_t>, DataTypeRow<DataType::int64, std::int64_t>>;

using RealTypes =
    BasicTypes::With<DataTypeRow<DataType::int8, std::int8_t>, DataTypeRow<DataType::int16, std::int16_t>,
                     DataTypeRow<DataType::uint8, std::uint8_t>, DataTypeRow<DataType::uint16, std::uint16_t>,
                     DataTypeRow<DataType::uint32, std::uint32_t>, DataTypeRow<DataType::uint64, std::uint64_t>,
                     DataTypeRow<DataType::float8_e4m3fn, Float8E4M3, __nv_fp8_e4m3>,
                     DataTypeRow<DataType::float8_e5m2, Float8E5M2, __nv_fp8_e5m2>>;

using AllTypes = RealTypes::With<DataTypeRow<DataType::complex64, Complex<float>>,
                                 DataTypeRow<DataType::complex128, Complex<double>>>;

}  // namespace detail

constexpr std::size_t size_of(DataType type) noexcept { return detail::AllTypes::size_of(type); }

/// It is `byte` for the types after `int64`: an array of those is bytes, except to all-reduce, reduce and
/// reduce-scatter.
template <class T>
inline constexpr DataType data_type_of = detail::BasicTypes::find<std::remove_cv_t<T>>();

}  // namespace peerheap
