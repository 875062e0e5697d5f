// Conversions between fp32 and the two 8-bit formats, rounding to nearest even. They are the same code on every
// processor, since sm_80 has no instructions for them.
#pragma once

#include "kernel/float16.hpp"

namespace peerheap::kernel {

template <class T>
inline constexpr bool is_float8 = std::is_same_v<T, Float8E4M3> || std::is_same_v<T, Float8E5M2>;

PEERHEAP_HOST_DEVICE float widen(Float8E5M2 value) {
  return widen(Float16{static_cast<std::uint16_t>(value.bits << 8)});
}

PEERHEAP_HOST_DEVICE float widen(Float8E4M3 value) {
  const unsigned magnitude = value.bits & 0x7FU;
  // Among the bits of a float16, whose exponent has a bias that is 8 higher.
  const unsigned bits = magnitude == 0x7F ? 0x7FFF : ((value.bits & 0x80U) << 8) | (magnitude << 7);
  return widen(Float16{static_cast<std::uint16_t>(bits)}) * 0x1p8F;
}

/// What is too large becomes the largest finite value, except that e5m2 keeps an infinity.
template <class T>
PEERHEAP_HOST_DEVICE T to_float8(float value) {
  constexpr bool e5m2 = std::is_same_v<T, Float8E5M2>;
  constexpr std::uint32_t mantissa_bits = e5m2 ? 2 : 3;
  constexpr std::uint32_t bias = e5m2 ? 15 : 7;
  constexpr std::uint32_t largest = e5m2 ? 0x7B : 0x7E;
  constexpr std::uint32_t infinity = 0x7F800000;
  constexpr std::uint32_t least_normal = (128 - bias) << 23;
  // One step of fp32 from here is one step of a subnormal, so an addition rounds for us.
  constexpr std::uint32_t rounder = least_normal + ((23 - mantissa_bits) << 23);

  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  if (magnitude > infinity) return {0x7F};
  std::uint32_t code =
      magnitude >= least_normal
          ? round_off(magnitude - ((127 - bias) << 23), 23 - mantissa_bits)
          : same_bits<std::uint32_t>(same_bits<float>(magnitude) + same_bits<float>(rounder)) - rounder;
  if (code > largest) code = e5m2 && magnitude == infinity ? 0x7C : largest;
  return {static_cast<std::uint8_t>(((bits >> 24) & 0x80) | code)};
}

/// The e4m3 of two values over `scale`, in the low bytes. Newer GPUs have an instruction that gives the same bits.
PEERHEAP_HOST_DEVICE std::uint32_t quantize_pair(float low, float high, float scale) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return device::detail::ptx::narrow_e4m3(low / scale, high / scale);
#else
  return to_float8<Float8E4M3>(low / scale).bits | (std::uint32_t{to_float8<Float8E4M3>(high / scale).bits} << 8);
#endif
}

}  // namespace peerheap::kernel
