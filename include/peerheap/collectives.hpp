// The collectives that gather, scatter and copy. all_reduce.hpp has `all_reduce` and `reduce`.
//
// Each enqueues on `stream` and returns, and can be captured in a CUDA graph. It throws InvalidArgument before anything
// is written, or the communicator's failure if there has been one. Options must be the same on all ranks, but for the
// arrays in them.
//
// Any memory that the rank's processor can reach will do. Each call names one array that peers reach directly if it is
// symmetric, which is faster for large messages. That one must then be the same part of the same buffer on all ranks.
// An empty array is never symmetric.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "peerheap/all_reduce.hpp"

namespace peerheap {

struct AllGatherOptions {
  /// The number of elements in each rank's shard. Without them, the shards are equal.
  std::span<const std::size_t> counts{};
  Algorithm algorithm = Algorithm::automatic;  ///< or `push` or `one_shot`
  int max_blocks = 0;                          ///< as in AllReduceOptions
};

/// Puts all ranks' `input` into every rank's `output`, in rank order. `input` may be this rank's place in `output`.
/// Peers reach `output` directly.
void all_gather(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream = {},
                const AllGatherOptions& options = {});

struct ReduceScatterOptions {
  ReduceOp op = ReduceOp::sum;

  /// The number of elements in each rank's shard. Without them, the shards are equal.
  std::span<const std::size_t> counts{};
  Algorithm algorithm = Algorithm::automatic;  ///< or `one_shot`, or for equal shards `push`
  int max_blocks = 0;
};

/// Gives each rank its shard of what `all_reduce` would give, bit for bit. `output` may be this rank's shard of
/// `input`. Peers reach `input` directly.
void reduce_scatter(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream = {},
                    const ReduceScatterOptions& options = {});

struct BroadcastOptions {
  Algorithm algorithm = Algorithm::automatic;  ///< in `two_shot`, each rank passes one slice on
  int max_blocks = 0;
  std::optional<ConstArrayRef> source{};  ///< what the root sends in place of `data`, which then gets a copy too
};

/// Copies the root's `data` into every other rank's. Peers reach `data` directly.
void broadcast(Communicator& comm, ArrayRef data, int root, StreamRef stream = {},
               const BroadcastOptions& options = {});

/// Sizes that the host need not know. They are read when the call runs, so each replay of a graph may have others.
struct Splits {
  ConstArrayRef sent;   ///< an int64 for each rank: how many rows of the input, in rank order from its start, go to it
  ArrayRef received{};  ///< if given, gets how many rows came from each rank; or zeros, if the call fails
  std::size_t row_elements = 1;
};

struct AllToAllOptions {
  /// With these, ranks' arrays may differ in size, and what comes is packed at the start of the output in rank order.
  /// Splits that do not fit the input, or that overflow an output, fail the communicator with InvalidArgument.
  std::optional<Splits> splits{};
  Algorithm algorithm = Algorithm::automatic;  ///< or `one_shot`, or without splits `push`
  int max_blocks = 0;
};

/// Cuts both arrays into equal parts, one for each rank. Part j of rank i's `input` becomes part i of rank j's
/// `output`. They must not overlap. Peers reach `output` directly.
void all_to_all(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream = {},
                const AllToAllOptions& options = {});

}  // namespace peerheap
