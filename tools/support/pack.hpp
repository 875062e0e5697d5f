#pragma once

#include <array>
#include <cstddef>

#include "peerheap/stream.hpp"

namespace peerheap::support {

struct Rows {
  std::byte* first;
  std::size_t pitch;
};

/// Queues one kernel that makes two strided copies, which is the least that NCCL needs to pack or unpack two faces.
/// It needs a build with CUDA.
void enqueue_pack(std::array<Rows, 2> to, std::array<Rows, 2> from, std::size_t row_bytes, std::size_t rows,
                  StreamRef stream);

}  // namespace peerheap::support
