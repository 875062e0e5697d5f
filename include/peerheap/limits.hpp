#pragma once

#include <cstddef>
#include <cstdint>

namespace peerheap {

/// The most ranks that a communicator has on one machine, and on all together.
inline constexpr int rank_limit = 64;
inline constexpr int job_rank_limit = 4096;

/// Signal channels are numbered from 0 to `channel_limit - 1`. So are the barriers of the in-kernel API.
inline constexpr int channel_limit = 256;

/// The tags of messages run from 0 to `tag_limit - 1`.
inline constexpr std::int64_t tag_limit = std::int64_t{1} << 31;

/// The most messages of requests that a rank may have outstanding to one peer, and as many from it.
inline constexpr int request_limit = 20'000;

/// A send of up to this many bytes does not wait for its receive.
inline constexpr std::size_t eager_limit = std::size_t{128} << 10;

/// The most axes of a field, and the most fields, in one halo exchange.
inline constexpr int halo_axis_limit = 5;
inline constexpr int halo_field_limit = 16;

/// The most experts of a plan, the most for one token, and the most `max_tokens * top_k`.
inline constexpr int expert_limit = 1024;
inline constexpr int top_k_limit = 32;
inline constexpr std::size_t choice_limit = std::size_t{1} << 20;

/// How many values of a token share a scale, when dispatch delivers FP8.
inline constexpr std::size_t fp8_group = 128;

}  // namespace peerheap
