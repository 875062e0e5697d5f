#pragma once

#include <cstddef>

namespace peerheap::test {

/// What one rank has sent, on all its communicators together.
struct NcclUse {
  std::size_t connections = 0;
  std::size_t crossings = 0;  // groups
  std::size_t messages = 0;
  std::size_t bytes = 0;

  NcclUse operator-(const NcclUse& before) const {
    return {connections - before.connections, crossings - before.crossings, messages - before.messages,
            bytes - before.bytes};
  }
};

}  // namespace peerheap::test
