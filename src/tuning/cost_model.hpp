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
  int sharing = 1;         // the ranks that share a GPU's L2 cache and memory
  bool measured = false;   // on this communicator's own links

  bool operator==(const LinkSpeed&) const = default;
};

struct LinkCosts {
  Link link;
  const char* name;
  LinkSpeed speed;           // where it is not measured; see `usual_speed`
  double moved_us;           // for each byte that one block loads or stores, anywhere
  double packet_us;          // for each packet that one block sends and receives, beyond those of `first_pass`
  double item_us;            // the same for 16 bytes of a halo
  double spilled_us;         // for each byte loaded or stored once those are more than the cache holds
  double read_back;          // what reading staged bytes adds to the time of sending them, if nothing is sent meanwhile
  bool overlaps;             // whether sending and a block's copies use different hardware
  std::size_t first_pass;    // the bytes that a block pushes while other latencies pass
  std::size_t share;         // the fewest bytes that are worth a block of their own
  std::size_t direct_share;  // the same on symmetric buffers
  std::size_t chunk;         // the most bytes that all blocks take from all ranks in one stage of a pipeline
  std::uint32_t poll_pause_ns;
  std::size_t matmul_rows;  // the most in a chunk of a fused matmul; 0 where nothing overlaps
};

const LinkCosts& costs_of(Link link);

/// The table's speed. Ranks on one GPU share its L2 cache and its launches, so there it depends on their number.
LinkSpeed usual_speed(Link link, int ranks);

/// The most bytes that one of so many blocks takes from all ranks in one stage of a pipeline.
std::size_t chunk_of_a_block(Link link, std::size_t blocks);

/// What one rank does in a call.
struct Traffic {
  std::size_t launches = 1;  // or rounds; each has the hops and the fences
  double hops = 0;           // in sequence; a round trip for a load counts as half
  int fences = 0;
  std::size_t sent = 0;
  std::size_t read_back = 0;  // of those, the bytes that are read from a staging area once all have been sent
  std::size_t moved = 0;      // bytes loaded or stored, locally or not
  std::size_t packets = 0;    // beyond each block's first pass
  int blocks = 1;
};

/// For pushing `bytes` to each of so many peers. A thread that `serves_all` has a packet for each of them.
Traffic push_traffic(Link link, std::size_t bytes, std::size_t peers, bool serves_all, int blocks);

double microseconds(Link link, const LinkSpeed& speed, const Traffic& traffic);

/// What one rank does in a pipeline, where the link, the block's copies and the flags all work at once.
struct PipelineTraffic {
  int stages;
  std::size_t sent;
  std::size_t moved;
  bool to_next_only = false;
  bool has_root = false;       // so half as many cells are in use
  std::size_t cell_bytes = 0;  // of a rank's staging area that it goes round in
};

double microseconds(Link link, const LinkSpeed& speed, const PipelineTraffic& traffic, std::size_t chunks, int blocks);

/// The size of a block that has work for so many threads. If there is room, one more warp is left to exchange the
/// calls.
int threads_for(std::size_t lanes);

}  // namespace peerheap::tuning
