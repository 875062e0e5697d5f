// What a transfer costs on each kind of link. Algorithms are chosen from these figures and their own counts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace peerheap::ops {

/// From the fastest to the slowest of those that can occur together; a communicator goes by its slowest.
enum class Link : std::uint8_t { same_gpu, nvlink, pcie, pinned, cpu };

struct LinkCosts {
  const char* name;
  double hop_us;      // from a store to the peer's seeing it
  double fence_us;    // what a release adds to that
  double sent_us;     // for each byte that a rank sends
  double moved_us;    // for each byte that one block loads or stores, anywhere
  double packet_us;   // for each packet that one block sends and receives
  std::size_t share;  // the fewest bytes that are worth a block of their own
  std::uint32_t poll_pause_ns;
};

const LinkCosts& costs_of(Link link);

}  // namespace peerheap::ops
