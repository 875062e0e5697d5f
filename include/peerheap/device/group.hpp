// The threads that make an in-kernel call together. All of them must make it, with the same arguments.
#pragma once

#include <concepts>

#include "peerheap/device/detail/config.hpp"

namespace peerheap::device {

/// `sync` is a barrier that orders the members' memory accesses. `all` is the same barrier with a vote.
template <class G>
concept Group = requires(const G& group) {
  { group.lane() } -> std::same_as<int>;
  { group.size() } -> std::same_as<int>;
  group.sync();
  { group.all(true) } -> std::same_as<bool>;
};

// NOLINTBEGIN(readability-convert-member-functions-to-static): groups of other kinds have state

/// The calling thread alone, on a GPU or the CPU.
struct Thread {
  [[nodiscard]] PEERHEAP_HOST_DEVICE int lane() const { return 0; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int size() const { return 1; }
  PEERHEAP_HOST_DEVICE void sync() const {}
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool all(bool vote) const { return vote; }
};

#if defined(__CUDACC__)

/// The calling thread's block, of any shape.
struct Block {
  [[nodiscard]] __device__ int lane() const {
    return static_cast<int>((((threadIdx.z * blockDim.y) + threadIdx.y) * blockDim.x) + threadIdx.x);
  }
  [[nodiscard]] __device__ int size() const { return static_cast<int>(blockDim.x * blockDim.y * blockDim.z); }
  __device__ void sync() const { __syncthreads(); }
  [[nodiscard]] __device__ bool all(bool vote) const { return __syncthreads_and(static_cast<int>(vote)) != 0; }
};

/// The calling thread's warp. The last warp of a block may be short.
struct Warp {
  [[nodiscard]] __device__ int lane() const { return Block{}.lane() % 32; }
  [[nodiscard]] __device__ int size() const { return min(32, Block{}.size() - (Block{}.lane() - lane())); }
  __device__ void sync() const { __syncwarp(~0U >> (32 - size())); }
  [[nodiscard]] __device__ bool all(bool vote) const {
    sync();
    return __all_sync(~0U >> (32 - size()), static_cast<int>(vote)) != 0;
  }
};

#endif

// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace peerheap::device
