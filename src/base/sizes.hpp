#pragma once

#include <cstddef>
#include <cstdint>

namespace peerheap {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

/// The most bytes in one array or allocation. Far from overflow, whatever it is multiplied by or added to.
inline constexpr std::size_t byte_limit = std::size_t{1} << 40;

constexpr std::size_t divide_up(std::size_t value, std::size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return divide_up(value, unit) * unit; }
constexpr std::size_t round_down(std::size_t value, std::size_t unit) { return value / unit * unit; }
constexpr std::size_t lowest_bit(std::size_t bits) { return bits & -bits; }

/// Wraps around if `to` lies before `from`, so one comparison tells whether it is inside a range.
inline std::size_t bytes_between(const void* from, const void* to) {
  return reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
}

}  // namespace peerheap
