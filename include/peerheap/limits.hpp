#pragma once

namespace peerheap {

/// The most ranks in a communicator.
inline constexpr int rank_limit = 64;

/// Signal channels are numbered from 0 to `channel_limit - 1`. So are the barriers of the in-kernel API.
inline constexpr int channel_limit = 256;

}  // namespace peerheap
