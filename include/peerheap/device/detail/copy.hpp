#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "peerheap/device/detail/config.hpp"

namespace peerheap::device::detail {

/// One thread's place among those that share a job.
struct Lanes {
  int lane;
  int size;
};

#if defined(__CUDA_ARCH__)

/// Copies what can go in `Unit`s, for two addresses that are equally far from a `Unit`'s alignment.
template <class Unit, int in_flight>
__device__ __forceinline__ void copy_in(Lanes lanes, std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t to_alignment = -reinterpret_cast<std::uintptr_t>(to) % sizeof(Unit);
  const auto head = static_cast<std::uint32_t>(min(bytes, to_alignment));
  const auto tail = static_cast<std::uint32_t>((bytes - head) % sizeof(Unit));
  const std::uint32_t step = lanes.size * sizeof(Unit);
  const std::size_t end = bytes - tail;

  PEERHEAP_NO_UNROLL
  for (std::size_t at = head + (lanes.lane * sizeof(Unit)); at < end; at += in_flight * step) {
    const auto left = static_cast<std::uint32_t>(min(end - at, std::size_t{1} << 30));
    Unit held[in_flight];
    PEERHEAP_UNROLL
    for (std::uint32_t k = 0; k < in_flight; ++k) {
      held[k] = k * step < left ? *reinterpret_cast<const Unit*>(from + at + (k * step)) : Unit{};
    }
    PEERHEAP_UNROLL
    for (std::uint32_t k = 0; k < in_flight; ++k) {
      if (k * step < left) *reinterpret_cast<Unit*>(to + at + (k * step)) = held[k];
    }
  }

  PEERHEAP_NO_UNROLL
  for (std::uint32_t i = lanes.lane; i < head + tail; i += lanes.size) {
    const std::size_t at = i < head ? i : end + (i - head);
    to[at] = from[at];
  }
}

#endif

/// Copies bytes of any alignment, shared out among `lanes`. It does not synchronise them.
PEERHEAP_HOST_DEVICE void copy(Lanes lanes, void* destination, const void* source, std::size_t bytes) {
  auto* const to = static_cast<std::byte*>(destination);
  const auto* const from = static_cast<const std::byte*>(source);
#if defined(__CUDA_ARCH__)
  const std::uintptr_t skew = reinterpret_cast<std::uintptr_t>(to) ^ reinterpret_cast<std::uintptr_t>(from);
  if (skew % 16 == 0) {
    copy_in<uint4, 8>(lanes, to, from, bytes);
  } else if (skew % 4 == 0) {
    copy_in<std::uint32_t, 4>(lanes, to, from, bytes);
  } else if (skew % 2 == 0) {
    copy_in<std::uint16_t, 4>(lanes, to, from, bytes);
  } else {
    copy_in<std::uint8_t, 4>(lanes, to, from, bytes);
  }
#else
  const auto lane = static_cast<std::size_t>(lanes.lane);
  const auto size = static_cast<std::size_t>(lanes.size);
  const std::size_t begin = bytes / size * lane;
  const std::size_t end = lane + 1 == size ? bytes : begin + (bytes / size);
  if (begin != end && to != from) std::memcpy(to + begin, from + begin, end - begin);
#endif
}

}  // namespace peerheap::device::detail
