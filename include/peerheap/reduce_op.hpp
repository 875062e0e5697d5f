#pragma once

#include <cstdint>

namespace peerheap {

/// Integers wrap on overflow, and their average rounds toward zero. `min` and `max` pass NaN on and put -0 below +0.
enum class ReduceOp : std::uint8_t { sum, average, min, max, product };

const char* to_string(ReduceOp op) noexcept;

}  // namespace peerheap
