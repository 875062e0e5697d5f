#pragma once

#include <cstddef>
#include <span>

namespace peerheap::exec {

/// The handles that CUDA's runtime knows all kernels by. Their parameters are the kernel's Args and a Piece.
std::span<const void* const> gpu_kernels();

/// Gives its index among those. Only while the library is being loaded.
std::size_t add_gpu_kernel(const void* handle);

struct Piece {
  unsigned index;
  unsigned count;
};

}  // namespace peerheap::exec
