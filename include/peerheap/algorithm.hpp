#pragma once

#include <cstdint>

namespace peerheap {

enum class Algorithm : std::uint8_t {
  automatic,  ///< the cheapest by the link's cost table
  push,       ///< straight to its receivers, with flags inside the data and no fence: for small messages
  one_shot,   ///< straight to its receivers, then one flag
  two_shot,   ///< each rank reduces one slice and hands it to the others: for large all-reduces
};

const char* to_string(Algorithm algorithm) noexcept;

}  // namespace peerheap
