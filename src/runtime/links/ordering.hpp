#pragma once

#include <string>
#include <vector>

#include "runtime/context.hpp"

namespace peerheap::runtime {

struct OrderingResult {
  std::size_t rounds;               // of payloads, and as many of packets
  std::vector<std::string> faults;  // in what this rank received
};

/// Tests for about so long whether writes arrive in order among this machine's ranks. Ranks on one GPU share its L2
/// cache, so only ranks on different GPUs can show a fault of a link.
/// Collective, for two ranks or more that have nothing under way.
OrderingResult test_ordering(detail::Context& context, const char* operation, os::Duration duration);

}  // namespace peerheap::runtime
