// Whether the ranks' GPUs can really reach each other's memory, and how fast.
#pragma once

#include <string>

#include "base/link.hpp"
#include "bootstrap/host_group.hpp"
#include "peer/driver.hpp"

namespace peerheap::peer {

struct LinkProbe {
  Link slowest;
  std::string fault{};   // why that is `pinned`
  std::string remedy{};  // and what would avoid it
};

// These are collective, and give the same on all ranks. `gpu` is this rank's, as its driver numbers it.

/// By what CUDA says, for links that have been proved before.
LinkProbe rate_links(bootstrap::HostGroup& host_group, const char* operation, peer::Driver& driver, int gpu);

/// Each rank also writes a word to every other and reads it back, on memory that is shared as a workspace would be.
LinkProbe probe_links(bootstrap::HostGroup& host_group, const char* operation, peer::Driver& driver, int gpu);

}  // namespace peerheap::peer
