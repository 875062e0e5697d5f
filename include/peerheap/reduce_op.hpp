#pragma once

#include <cstdint>

namespace peerheap {

/// Integers wrap on overflow, and their average rounds toward zero. `min` and `max` pass NaN on and put -0 below +0.
/// A finite result that is too large for an 8-bit float becomes its largest. Complex numbers have `sum` and `average`.
enum class ReduceOp : std::uint8_t { sum, average, min, max, product };

const char* to_string(ReduceOp op) noexcept;

}  // namespace peerheap
