#pragma once

#include <cstddef>
#include <cstdint>

struct ncclWindow_vidmem;  // NOLINT(readability-identifier-naming)

namespace peerheap::heap {

/// Where an address lies in symmetric memory.
struct Location {
  std::uint64_t buffer;  // which allocation, counting from 1
  std::size_t offset;    // within it
  std::size_t stride;    // from one rank's copy to the next
  int owner;             // the local rank whose copy it is
  std::byte* address;    // in the window, where the stride holds; the one that users know may be another
  ncclWindow_vidmem* registration;
  std::size_t window_offset;
};

}  // namespace peerheap::heap
