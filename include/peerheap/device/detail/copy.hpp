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

/// Which end of a copy will not be used again soon, so that a GPU's L2 cache gives it up first.
enum class Streaming : std::uint8_t { neither, source, destination, both };

#if defined(__CUDA_ARCH__)

/// Copies whole, aligned `Unit`s.
template <class Unit, int in_flight, Streaming streaming = Streaming::neither>
__device__ __forceinline__ void copy_units(Lanes lanes, std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr bool streams_source = streaming == Streaming::source || streaming == Streaming::both;
  constexpr bool streams_destination = streaming == Streaming::destination || streaming == Streaming::both;
  const std::uint32_t step = lanes.size * sizeof(Unit);
  PEERHEAP_NO_UNROLL
  for (std::size_t at = lanes.lane * sizeof(Unit); at < bytes; at += in_flight * step) {
    const auto left = static_cast<std::uint32_t>(min(bytes - at, std::size_t{1} << 30));
    Unit held[in_flight];
    PEERHEAP_UNROLL
    for (std::uint32_t k = 0; k < in_flight; ++k) {
      const auto* unit = reinterpret_cast<const Unit*>(from + at + (k * step));
      held[k] = k * step >= left ? Unit{} : streams_source ? __ldcs(unit) : *unit;
    }
    PEERHEAP_UNROLL
    for (std::uint32_t k = 0; k < in_flight; ++k) {
      auto* unit = reinterpret_cast<Unit*>(to + at + (k * step));
      if (k * step < left) streams_destination ? __stcs(unit, held[k]) : (void)(*unit = held[k]);
    }
  }
}

/// For two addresses that are equally far from a `Unit`'s alignment.
template <class Unit>
__device__ __forceinline__ void copy_in(Lanes lanes, std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t to_alignment = -reinterpret_cast<std::uintptr_t>(to) % sizeof(Unit);
  const auto head = static_cast<std::uint32_t>(min(bytes, to_alignment));
  const auto tail = static_cast<std::uint32_t>((bytes - head) % sizeof(Unit));
  const std::size_t end = bytes - tail;
  copy_units<Unit, 4>(lanes, to + head, from + head, end - head);
  PEERHEAP_NO_UNROLL
  for (std::uint32_t i = lanes.lane; i < head + tail; i += lanes.size) {
    const std::size_t at = i < head ? i : end + (i - head);
    to[at] = from[at];
  }
}

__device__ __noinline__ inline void copy_unaligned(Lanes lanes, std::byte* to, const std::byte* from,
                                                   std::size_t bytes) {
  const std::uintptr_t skew = reinterpret_cast<std::uintptr_t>(to) ^ reinterpret_cast<std::uintptr_t>(from);
  if (skew % 16 == 0) {
    copy_in<uint4>(lanes, to, from, bytes);
  } else if (skew % 4 == 0) {
    copy_in<std::uint32_t>(lanes, to, from, bytes);
  } else if (skew % 2 == 0) {
    copy_in<std::uint16_t>(lanes, to, from, bytes);
  } else {
    copy_in<std::uint8_t>(lanes, to, from, bytes);
  }
}

#endif

/// Copies bytes of any alignment, shared out among `lanes`. It does not synchronise them.
template <Streaming streaming = Streaming::neither>
PEERHEAP_HOST_DEVICE void copy(Lanes lanes, void* destination, const void* source, std::size_t bytes) {
  auto* const to = static_cast<std::byte*>(destination);
  const auto* const from = static_cast<const std::byte*>(source);
#if defined(__CUDA_ARCH__)
  const bool aligned = (reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % 16 == 0;
  const std::size_t whole = aligned ? bytes / 16 * 16 : 0;
  copy_units<uint4, 8, streaming>(lanes, to, from, whole);
  if (whole != bytes) copy_unaligned(lanes, to + whole, from + whole, bytes - whole);
#else
  const auto lane = static_cast<std::size_t>(lanes.lane);
  const auto size = static_cast<std::size_t>(lanes.size);
  const std::size_t begin = bytes / size * lane;
  const std::size_t end = lane + 1 == size ? bytes : begin + (bytes / size);
  if (begin != end && to != from) std::memcpy(to + begin, from + begin, end - begin);
#endif
}

}  // namespace peerheap::device::detail
