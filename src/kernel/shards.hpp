#pragma once

#include "kernel/kernel.hpp"

namespace peerheap::kernel {

/// Where each rank's shard starts in the whole array, and where the last one ends.
struct Shards {
  std::size_t start[rank_limit + 1];

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::size_t bytes(int rank) const { return start[rank + 1] - start[rank]; }
};

}  // namespace peerheap::kernel
