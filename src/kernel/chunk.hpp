// A few bytes of a message, held in registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "peerheap/device/detail/config.hpp"
#include "peerheap/device/detail/ptx.hpp"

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
    return available >= size && is_aligned(from) ? read(from) : read_bytes(from, at_most_all(available));
  }

  PEERHEAP_HOST_DEVICE void write(std::byte* to) const {
#if defined(__CUDA_ARCH__)
    *reinterpret_cast<Chunk*>(to) = *this;
#else
    std::memcpy(to, this, size);
#endif
  }

  PEERHEAP_HOST_DEVICE void write(std::byte* to, std::size_t available) const {
    available >= size&& is_aligned(to) ? write(to) : write_bytes(*this, to, at_most_all(available));
  }

  /// These two are for aligned bytes that will not be used again soon, as in `Streaming`.
  PEERHEAP_HOST_DEVICE static Chunk read_streaming(const std::byte* from, [[maybe_unused]] bool really)
    requires(size == 16)
  {
#if defined(__CUDA_ARCH__)
    const uint4 words = device::detail::ptx::load_vector(from, really);
    return {{words.x, words.y, words.z, words.w}};
#else
    return read(from);
#endif
  }

  PEERHEAP_HOST_DEVICE void write_streaming(std::byte* to) const
    requires(size == 16)
  {
#if defined(__CUDA_ARCH__)
    __stcs(reinterpret_cast<uint4*>(to), {word[0], word[1], word[2], word[3]});
#else
    write(to);
#endif
  }

 private:
  PEERHEAP_HOST_DEVICE static std::uint32_t at_most_all(std::size_t bytes) {
    return static_cast<std::uint32_t>(bytes < size ? bytes : size);
  }

  // Inline, these would be most of a short kernel's code.
  PEERHEAP_OUT_OF_LINE static Chunk read_bytes(const std::byte* from, std::uint32_t bytes) {
    Chunk chunk{};
#if defined(__CUDA_ARCH__)
    PEERHEAP_UNROLL
    for (std::uint32_t i = 0; i < size; ++i) {
      if (i < bytes) chunk.word[i / 4] |= static_cast<std::uint32_t>(from[i]) << (i % 4 * 8);
    }
#else
    std::memcpy(&chunk, from, bytes);
#endif
    return chunk;
  }

  PEERHEAP_OUT_OF_LINE static void write_bytes(Chunk chunk, std::byte* to, std::uint32_t bytes) {
#if defined(__CUDA_ARCH__)
    PEERHEAP_UNROLL
    for (std::uint32_t i = 0; i < size; ++i) {
      if (i < bytes) to[i] = static_cast<std::byte>(chunk.word[i / 4] >> (i % 4 * 8));
    }
#else
    std::memcpy(to, &chunk, bytes);
#endif
  }
};

}  // namespace peerheap::kernel
