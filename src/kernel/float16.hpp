// Conversions between fp32 and the two 16-bit formats, rounding to nearest even. The GPU has instructions for them.
// The CPU forms give the same bits, NaN payloads aside, and need no instruction set or compiler extension.
#pragma once

#include <cstdint>
#include <cstring>

#include "peerheap/data_type.hpp"
#include "peerheap/device/detail/config.hpp"
#include "peerheap/device/detail/ptx.hpp"

namespace peerheap::kernel {

/// The types that are widened to fp32 for arithmetic.
template <class T>
inline constexpr bool is_narrow_float = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <class To, class From>
PEERHEAP_HOST_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

PEERHEAP_HOST_DEVICE float widen(BFloat16 value) { return same_bits<float>(std::uint32_t{value.bits} << 16); }

PEERHEAP_HOST_DEVICE float widen(Float16 value) {
#if defined(__CUDA_ARCH__)
  return device::detail::ptx::widen_float16(value.bits);
#else
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  const std::uint32_t exponent_shift = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const std::uint32_t bits = magnitude < 0x400
                                 ? same_bits<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F)
                                 : (magnitude << 13) + (exponent_shift << 23);
  return same_bits<float>(bits | ((value.bits & 0x8000U) << 16));
#endif
}

/// For the types of models.
template <class T>
PEERHEAP_HOST_DEVICE float to_float(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return widen(value);
  }
}

/// Drops the low `shift` bits, rounding to nearest even.
PEERHEAP_HOST_DEVICE std::uint32_t round_off(std::uint32_t bits, int shift) {
  return (bits + ((1U << (shift - 1)) - 1) + ((bits >> shift) & 1)) >> shift;
}

template <class T>
inline std::uint32_t narrow(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return 0x7FFF;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return round_off(bits, 16);
  } else {
    const std::uint32_t sign = (bits >> 16) & 0x8000;
    if (magnitude >= same_bits<std::uint32_t>(0x1p16F)) return sign | 0x7C00;
    if (magnitude >= same_bits<std::uint32_t>(0x1p-14F)) return sign | round_off(magnitude - ((127 - 15) << 23), 13);
    // Above 0.5 one step of fp32 is 2^-24, which is one step of a subnormal fp16, so the addition rounds for us.
    return sign | (same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - same_bits<std::uint32_t>(0.5F));
  }
}

/// Two values of type T in one word.
template <class T>
PEERHEAP_HOST_DEVICE std::uint32_t narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__)
  return std::is_same_v<T, BFloat16> ? device::detail::ptx::narrow_bfloat16(low, high)
                                     : device::detail::ptx::narrow_float16(low, high);
#else
  return narrow<T>(low) | (narrow<T>(high) << 16);
#endif
}

}  // namespace peerheap::kernel
