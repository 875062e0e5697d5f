// A few bytes of a message, held in registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "peerheap/device/detail/config.hpp"

namespace peerheap::kernel {

template <std::size_t size>
struct alignas(size) Chunk {
  std::uint32_t word[size / 4];

  PEERHEAP_HOST_DEVICE static bool is_aligned(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) % size == 0;
  }

  /// For an aligned address.
  PEERHEAP_HOST_DEVICE static Chunk read(const std::byte* from) {
#if defined(__CUDA_ARCH__)
    return *reinterpret_cast<const Chunk*>(from);
#else
    Chunk chunk;
    std::memcpy(&chunk, from, size);
    return chunk;
#endif
  }

  /// For any address, with `available` bytes behind it. Bytes beyond those are zero.
  PEERHEAP_HOST_DEVICE static Chunk read(const std::byte* from, std::size_t available) {
    if (available >= size && is_aligned(from)) return read(from);
    Chunk chunk{};
#if defined(__CUDA_ARCH__)
    PEERHEAP_UNROLL
    for (std::size_t i = 0; i < size; ++i) {
      if (i < available) chunk.word[i / 4] |= static_cast<std::uint32_t>(from[i]) << (i % 4 * 8);
    }
#else
    available >= size ? std::memcpy(&chunk, from, size) : std::memcpy(&chunk, from, available);
#endif
    return chunk;
  }

  PEERHEAP_HOST_DEVICE void write(std::byte* to) const {
#if defined(__CUDA_ARCH__)
    *reinterpret_cast<Chunk*>(to) = *this;
#else
    std::memcpy(to, this, size);
#endif
  }

  PEERHEAP_HOST_DEVICE void write(std::byte* to, std::size_t available) const {
    if (available >= size && is_aligned(to)) return write(to);
#if defined(__CUDA_ARCH__)
    PEERHEAP_UNROLL
    for (std::size_t i = 0; i < size; ++i) {
      if (i < available) to[i] = static_cast<std::byte>(word[i / 4] >> (i % 4 * 8));
    }
#else
    available >= size ? std::memcpy(to, this, size) : std::memcpy(to, this, available);
#endif
  }
};

}  // namespace peerheap::kernel
