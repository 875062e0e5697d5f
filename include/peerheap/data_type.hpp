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

constexpr std::size_t size_of(DataType type) noexcept {
  switch (type) {
    case DataType::float16:
    case DataType::bfloat16: return 2;
    case DataType::float32:
    case DataType::int32: return 4;
    case DataType::float64:
    case DataType::int64: return 8;
    default: return 1;
  }
}

template <class T>
inline constexpr DataType data_type_of = [] {
  using U = std::remove_cv_t<T>;
  constexpr bool signed_integer = std::is_integral_v<U> && std::is_signed_v<U>;
  if (std::is_same_v<U, Float16> || std::is_same_v<U, __half>) return DataType::float16;
  if (std::is_same_v<U, BFloat16> || std::is_same_v<U, __nv_bfloat16>) return DataType::bfloat16;
  if (std::is_same_v<U, float>) return DataType::float32;
  if (std::is_same_v<U, double>) return DataType::float64;
  if (signed_integer && sizeof(U) == 4) return DataType::int32;
  if (signed_integer && sizeof(U) == 8) return DataType::int64;
  return DataType::byte;
}();

}  // namespace peerheap
