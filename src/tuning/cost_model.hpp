// What a transfer costs on each kind of link. Algorithms are chosen from these figures and their own counts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/link.hpp"

namespace peerheap::tuning {

/// What `runtime::measure_links` can find out.
struct LinkSpeed {
  double hop_us;           // from a store to the peer's seeing it
  double fence_us;         // what a release adds to that
  double sent_us;          // for each byte that a rank sends, while all send to all
  double sent_to_next_us;  // the same, while each sends only to the next
  bool measured = false;   // on this communicator's own links

  bool operator==(const LinkSpeed&) const = default;
};

struct LinkCosts {
  Link link;
  const char* name;
  LinkSpeed speed;
  double moved_us;    // for each byte that one block loads or stores, anywhere
  double packet_us;   // for each packet that one block sends and receives
  std::size_t share;  // the fewest bytes that are worth a block of their own
  std::size_t chunk;  // the most bytes that a block takes from all ranks in one stage of a pipeline
  std::uint32_t poll_pause_ns;
  std::size_t matmul_rows;  // the most in a chunk of a fused matmul; 0 where nothing overlaps
};

const LinkCosts& costs_of(Link link);

/// What one rank does in a call.
struct Traffic {
  std::size_t launches = 1;  // or rounds; each has the hops and the fences
  int hops = 0;              // in sequence
  int fences = 0;
  std::size_t sent = 0;
  std::size_t moved = 0;  // bytes loaded or stored, locally or not
  std::size_t packets = 0;
  int blocks = 1;
};

double microseconds(Link link, const LinkSpeed& speed, const Traffic& traffic);

/// What one rank does in a pipeline, where the link, the block's copies and the flags all work at once.
struct PipelineTraffic {
  int stages;
  std::size_t sent;
  std::size_t moved;
  bool to_next_only = false;
};

double microseconds(Link link, const LinkSpeed& speed, const PipelineTraffic& traffic, std::size_t chunks, int blocks);

/// The size of a block that has work for so many threads. If there is room, one more warp is left to exchange the
/// calls.
int threads_for(std::size_t lanes);

}  // namespace peerheap::tuning
