// The 23 bits in which a call says how its elements are arranged. 0 is a flat array, which matches any row-major shape.
#pragma once

#include <cstdint>

#include "peerheap/device/detail/state.hpp"

namespace peerheap::kernel {

enum class LayoutKind : std::uint8_t {
  flat,
  two_axes,     ///< the value is the length of the first
  three_axes,   ///< it has those of the first two, in 10 bits each
  other_shape,  ///< it is a fingerprint
  permuted,     ///< likewise, of the order of the elements
  schedule,  ///< for the empty message that opens a pipeline's step: 13 bits of microbatches, 6 of chunks, and whether
             ///< it is forward only
};

inline constexpr int layout_value_bits = 20;

constexpr std::uint32_t layout_code(LayoutKind kind, std::uint64_t value) {
  return (static_cast<std::uint32_t>(kind) << layout_value_bits) | (value % (1U << layout_value_bits));
}

PEERHEAP_HOST_DEVICE bool layouts_match(std::uint32_t a, std::uint32_t b) {
  return a == b ||
         ((a == 0 || b == 0) && (a | b) >> layout_value_bits <= static_cast<unsigned>(LayoutKind::other_shape));
}

/// A call's second word has the count in 41 bits, and then the layout.
PEERHEAP_HOST_DEVICE bool calls_match(const device::detail::PackedCall& a, const device::detail::PackedCall& b) {
  return a.word[0] == b.word[0] && a.word[2] == b.word[2] && a.word[3] == b.word[3] &&
         (a.word[1] ^ b.word[1]) << 23 == 0 &&
         layouts_match(static_cast<std::uint32_t>(a.word[1] >> 41), static_cast<std::uint32_t>(b.word[1] >> 41));
}

}  // namespace peerheap::kernel
