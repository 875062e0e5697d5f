// A fused kernel, written once for the GPU and the CPU: each rank computes a shard and gives it to all the others.
#pragma once

#include <peerheap/device.hpp>

namespace example {

inline constexpr std::size_t shard = 4096;

/// Computes part `part` of `parts` of this rank's shard of `all`, and gathers the same part of every other shard.
/// Parts run side by side, so each has a channel of its own.
template <peerheap::device::Group Group>
PEERHEAP_HOST_DEVICE void square_and_gather(const Group& group, const peerheap::device::CommunicatorView& comm,
                                            const peerheap::device::BufferView<int>& all, int part, int parts) {
  const std::size_t count = shard / static_cast<std::size_t>(parts);
  const std::size_t first = (static_cast<std::size_t>(comm.rank()) * shard) + (static_cast<std::size_t>(part) * count);
  const auto mine = all.slice(first, count);
  for (auto i = static_cast<std::size_t>(group.lane()); i < count; i += static_cast<std::size_t>(group.size())) {
    const auto x = static_cast<int>((first + i) % 10'000);
    mine.data()[i] = x * x;
  }

  for (int peer = 0; peer < comm.size(); ++peer) {
    if (peer != comm.rank()) peerheap::device::put_signal(group, comm, mine, mine.data(), peer, part);
  }
  for (int peer = 0; peer < comm.size(); ++peer) {
    // A wait that fails has been reported. The kernel has only to end.
    if (peer != comm.rank() && !peerheap::device::wait_signal(group, comm, peer, part)) return;
  }
}

inline bool holds_squares(const int* values, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    if (values[i] != static_cast<int>((i % 10'000) * (i % 10'000))) return false;
  }
  return true;
}

}  // namespace example
