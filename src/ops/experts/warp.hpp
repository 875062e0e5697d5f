// What the lanes of a warp work out together, where one lane alone would take a step for each item.
#pragma once

#include <bit>

#include "kernel/lockstep.hpp"
#include "ops/experts/args.hpp"

namespace peerheap::kernel::experts {

/// The largest `value(i)` for i below `count`.
template <class Value>
PEERHEAP_HOST_DEVICE std::uint32_t largest_of(std::uint32_t lane, std::uint32_t count, Value value) {
  std::uint32_t largest = 0;
  PEERHEAP_NO_UNROLL
  for (std::uint32_t i = lane % Lockstep::size; i < count; i += Lockstep::size) largest = most(largest, value(i));
#if defined(__CUDA_ARCH__)
  largest = __reduce_max_sync(~0U, largest);
#endif
  return largest;
}

/// The union of `bits(k)` for each k of a token.
template <class Bits>
PEERHEAP_HOST_DEVICE Word union_of([[maybe_unused]] std::uint32_t lane, std::uint32_t top_k, Bits bits) {
#if defined(__CUDA_ARCH__)
  const Word own = lane % warp_size < top_k ? bits(lane % warp_size) : 0;
  return (Word{__reduce_or_sync(~0U, static_cast<unsigned>(own >> 32))} << 32) |
         __reduce_or_sync(~0U, static_cast<unsigned>(own));
#else
  Word all = 0;
  for (std::uint32_t k = 0; k < top_k; ++k) all |= bits(k);
  return all;
#endif
}

template <class Job>
PEERHEAP_HOST_DEVICE void for_each_bit(Word bits, Job job) {
  PEERHEAP_NO_UNROLL
  for (; bits != 0; bits &= bits - 1) {
#if defined(__CUDA_ARCH__)
    job(static_cast<std::uint32_t>(__ffsll(static_cast<long long>(bits)) - 1));
#else
    job(static_cast<std::uint32_t>(std::countr_zero(bits)));
#endif
  }
}

}  // namespace peerheap::kernel::experts
