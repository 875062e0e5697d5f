// A copy to several places that loads its source once.
#pragma once

#include "kernel/chunk.hpp"
#include "kernel/subgroups.hpp"

namespace peerheap::kernel {

/// Copies whole vectors to `destination(i)` for each i below `count`, skipping null ones, and loads each vector once.
/// Returns how many bytes that was: none if an address is unaligned, or on the CPU, where memcpy is faster.
template <class Destination>
PEERHEAP_HOST_DEVICE std::uint32_t spread_vectors([[maybe_unused]] Lanes lanes,
                                                  [[maybe_unused]] const std::byte* source,
                                                  [[maybe_unused]] std::uint32_t bytes, [[maybe_unused]] int count,
                                                  [[maybe_unused]] Destination destination) {
#if defined(__CUDA_ARCH__)
  using Vector = Chunk<16>;
  constexpr std::uint32_t in_flight = 8;
  bool aligned = Vector::is_aligned(source);
  PEERHEAP_NO_UNROLL
  for (int i = lanes.lane % warp_size; i < count; i += warp_size) aligned &= Vector::is_aligned(destination(i));
  if (!__all_sync(~0U, aligned)) return 0;

  const std::uint32_t whole = bytes / 16 * 16;
  const std::uint32_t step = lanes.size * 16;
  PEERHEAP_NO_UNROLL
  for (std::uint32_t at = lanes.lane * 16; at < whole; at += in_flight * step) {
    Vector held[in_flight];
    PEERHEAP_UNROLL
    for (std::uint32_t k = 0; k < in_flight; ++k)
      held[k] = at + (k * step) < whole ? Vector::read(source + at + (k * step)) : Vector{};
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      std::byte* to = destination(i);
      if (to == nullptr) continue;
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < in_flight; ++k) {
        if (at + (k * step) < whole) held[k].write(to + at + (k * step));
      }
    }
  }
  return whole;
#else
  return 0;
#endif
}

/// The same for all bytes. Whole warps must call it.
template <class Destination>
PEERHEAP_HOST_DEVICE void spread(Lanes lanes, const std::byte* source, std::size_t bytes, int count,
                                 Destination destination) {
  const std::uint32_t done = spread_vectors(lanes, source, static_cast<std::uint32_t>(bytes), count, destination);
  PEERHEAP_NO_UNROLL
  for (int i = 0; i < count && done != bytes; ++i) {
    if (std::byte* to = destination(i)) copy(lanes, to + done, source + done, bytes - done);
  }
}

}  // namespace peerheap::kernel
