#pragma once

#include <cstddef>
#include <cstdint>

namespace peerheap::heap {

/// Where an address lies in symmetric memory.
struct Place {
  std::uint64_t buffer;  // which allocation, counting from 1
  std::size_t offset;    // within it
  std::size_t stride;    // from one rank's copy to the next
  int owner;             // the rank whose copy it is
  std::byte* address;    // in the window, where the stride holds; a guest's own address is another
};

}  // namespace peerheap::heap
