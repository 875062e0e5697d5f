// What an executor and a protocol know of each other.
//
// A kernel is a struct with `Args` and `run(group, grid, args)`. An executor runs it once for each
// block, and each piece of a message is a launch of its own. Beyond `Group`, an executor's group has
// `first(offer, lanes)`: a barrier that gives all of them the offer of the lowest lane that has one, or `no_offer`;
// and `shared<T>()`: an uninitialised T of at most `shared_limit` bytes, the same for all its threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernel/chunk.hpp"
#include "peerheap/device/detail/copy.hpp"
#include "peerheap/device/detail/wait.hpp"
#include "peerheap/device/group.hpp"

namespace peerheap::kernel {

using device::Group;
using device::detail::copy;
using device::detail::Handle;
using device::detail::Lanes;
using device::detail::load;

using device::detail::Operation;
using device::detail::Order;
using device::detail::PackedCall;
using device::detail::store;
using device::detail::Streaming;
using device::detail::Word;
using device::detail::WordPair;

inline constexpr int warp_size = 32;
inline constexpr int block_threads = 512;

/// The most blocks in one launch.
inline constexpr int block_limit = 256;

inline constexpr Word no_offer = ~Word{0};

inline constexpr std::size_t shared_limit = std::size_t{36} * 1024;

struct Grid {
  int block;
  int blocks;
  std::uint32_t piece;
  std::uint32_t pieces;
};

template <Group G>
PEERHEAP_HOST_DEVICE Lanes lanes_of(const G& group) {
  return {group.lane(), group.size()};
}

/// Some bytes of a message.
struct Range {
  std::size_t begin;
  std::size_t bytes;
};

/// Share number `index` of a message that is cut into equal shares. The last ones may be short or empty.
PEERHEAP_HOST_DEVICE Range share_of(std::size_t total, std::size_t share, std::size_t index) {
  const std::size_t begin = index * share < total ? index * share : total;
  return {begin, total - begin < share ? total - begin : share};
}

/// This block's share of one round or chunk of a segment.
PEERHEAP_HOST_DEVICE Range block_share(Grid grid, std::uint32_t round, std::size_t total, std::size_t share) {
  return share_of(total, share,
                  (std::size_t{round} * static_cast<unsigned>(grid.blocks)) + static_cast<unsigned>(grid.block));
}

/// Keeps a GPU's compiler from putting off the arithmetic for these values until after a wait.
template <class... Known>
PEERHEAP_HOST_DEVICE void compute_now([[maybe_unused]] Known... known) {
#if defined(__CUDA_ARCH__)
  (device::detail::ptx::compute_now((std::uint64_t)known), ...);
#endif
}

/// The same for values of 4 or 8 bytes, which it then keeps in registers.
template <class... Value>
PEERHEAP_HOST_DEVICE void keep([[maybe_unused]] Value&... values) {
#if defined(__CUDA_ARCH__)
  (device::detail::ptx::keep(values), ...);
#endif
}

/// A kernel may start before the stream's earlier ones have ended, and must call this before it touches memory.
/// The `known` values are worked out first, while there is time to spare.
template <class... Known>
PEERHEAP_HOST_DEVICE void wait_for_stream([[maybe_unused]] Known... known) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof...(known) != 0) device::detail::ptx::finish_arithmetic(((std::uint64_t)known | ...));
  device::detail::ptx::wait_for_earlier_kernels();
#endif
}

/// Lets the stream's next kernel be set up, once one thread of each block has said so. That kernel may then take every
/// free SM, so a thread calls this only if it knows that the peers' blocks, which may share the GPU, have started.
PEERHEAP_HOST_DEVICE void admit_next_kernel() {
#if defined(__CUDA_ARCH__)
  device::detail::ptx::admit_next_kernel();
#endif
}

/// On the CPU, asks for the first few cache lines of a range.
PEERHEAP_HOST_DEVICE void prefetch([[maybe_unused]] const void* data, [[maybe_unused]] std::size_t bytes) {
#if !defined(__CUDA_ARCH__)
  for (std::size_t at = 0; at < bytes && at < 2048; at += 64)
    __builtin_prefetch(static_cast<const std::byte*>(data) + at);
#endif
}

/// On a GPU that can, asks for the whole of a range with one instruction.
PEERHEAP_HOST_DEVICE void prefetch_to_l2([[maybe_unused]] const std::byte* data, [[maybe_unused]] std::uint32_t bytes) {
#if defined(__CUDA_ARCH__)
  const auto skipped = static_cast<std::uint32_t>(-reinterpret_cast<std::uintptr_t>(data) % 16);
  if (bytes >= skipped + 16) device::detail::ptx::prefetch_to_l2(data + skipped, (bytes - skipped) / 16 * 16);
#endif
}

/// A value with every bit set is a NaN in all four floating-point formats.
PEERHEAP_HOST_DEVICE void fill_with_nan(Lanes lanes, std::byte* data, std::size_t bytes) {
  const auto lane = static_cast<std::size_t>(lanes.lane);
  const auto step = static_cast<std::size_t>(lanes.size);
  const std::size_t pairs =
      reinterpret_cast<std::uintptr_t>(data) % sizeof(WordPair) == 0 ? bytes / sizeof(WordPair) : 0;
  PEERHEAP_NO_UNROLL
  for (std::size_t i = lane; i < pairs; i += step) {
    Chunk<16>{{~0U, ~0U, ~0U, ~0U}}.write(data + (i * sizeof(WordPair)));
  }
  PEERHEAP_NO_UNROLL
  for (std::size_t i = (pairs * sizeof(WordPair)) + lane; i < bytes; i += step) data[i] = std::byte{0xFF};
}

}  // namespace peerheap::kernel
