// The faces whose neighbours are on other machines. Pure logic.
//
// They are packed into an outbox, and cross the network as one transfer for each peer, into an inbox. From there the
// plan's own kernels take them as faces that this rank sends to itself. So the reverse exchange adds in the same order
// as on one machine.
#pragma once

#include "bootstrap/rank_map.hpp"
#include "nccl/comm.hpp"
#include "ops/halo/buffer_layout.hpp"

namespace peerheap::ops {

class RemoteFaces {
 public:
  struct Place {
    std::size_t out;
    std::size_t in;
  };

  RemoteFaces(const BufferLayout& buffer_layout, const bootstrap::RankMap& rank_map);

  /// Offsets in one piece of memory that has `bytes`. Nothing for a face of BufferLayout::faces that does not cross.
  [[nodiscard]] const std::optional<Place>& place(std::size_t face) const { return places_[face]; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] std::vector<nccl::Transfer> transfers(std::byte* memory) const;

 private:
  struct Run {
    int peer;
    std::size_t begin;  // of the outbox, which the inbox follows
    std::size_t bytes;
  };

  std::vector<std::optional<Place>> places_;
  std::vector<Run> runs_;
  std::size_t bytes_ = 0;
};

}  // namespace peerheap::ops
