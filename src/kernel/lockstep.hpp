#pragma once

#include "kernel/kernel.hpp"

namespace peerheap::kernel {

/// The threads that work in step: a warp on a GPU, and one thread on the CPU.
struct Lockstep {
#if defined(__CUDA_ARCH__)
  static constexpr std::uint32_t size = warp_size;
#else
  static constexpr std::uint32_t size = 1;
#endif

  /// All of them get the same bits.
  PEERHEAP_HOST_DEVICE static float sum(float value) {
#if defined(__CUDA_ARCH__)
    PEERHEAP_UNROLL
    for (int distance = warp_size / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
#endif
    return value;
  }

  /// The sum of the values of the lanes before this one.
  PEERHEAP_HOST_DEVICE static std::uint32_t sum_before([[maybe_unused]] std::uint32_t lane, std::uint32_t value) {
    std::uint32_t sum = value;  // NOLINT(misc-const-correctness)
#if defined(__CUDA_ARCH__)
    PEERHEAP_UNROLL
    for (std::uint32_t distance = 1; distance < size; distance *= 2) {
      const std::uint32_t lower = __shfl_up_sync(~0U, sum, distance);
      sum += lane >= distance ? lower : 0;
    }
#endif
    return sum - value;
  }
};

/// Adds to a counter in a block's shared memory, and gives what it was. It orders nothing.
// NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes it
PEERHEAP_HOST_DEVICE std::uint32_t count_up(std::uint32_t* counter) {
#if defined(__CUDA_ARCH__)
  return atomicAdd(counter, 1U);
#else
  return __atomic_fetch_add(counter, 1U, __ATOMIC_RELAXED);
#endif
}

}  // namespace peerheap::kernel
