#pragma once

#include <cstdint>

namespace peerheap {

enum class Algorithm : std::uint8_t {
  automatic,  ///< the cheapest by the link's cost table
  push,       ///< straight to its receivers, with flags inside the data and no fence: for small messages
  one_shot,   ///< straight to its receivers, then one flag
  two_shot,   ///< each rank takes one slice and hands it on: for large reductions and broadcasts
  pipelined,  ///< by remote writes alone, in chunks that overlap: for large messages on any memory
  ring,       ///< each rank writes only to the next: for all-reduce and reduce, with ReduceOrder::any
};

const char* to_string(Algorithm algorithm) noexcept;

}  // namespace peerheap
