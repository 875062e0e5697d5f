#pragma once

#include <cstddef>

namespace peerheap::exec {

/// The handle that CUDA's runtime knows a kernel of the catalog by. Its parameters are the kernel's Args and a Piece.
const void* cuda_kernel(std::size_t id);

struct Piece {
  unsigned index;
  unsigned count;
};

}  // namespace peerheap::exec
