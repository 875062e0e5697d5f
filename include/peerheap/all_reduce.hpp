#pragma once

#include <cstddef>
#include <cstdint>

#include "peerheap/algorithm.hpp"
#include "peerheap/array_ref.hpp"
#include "peerheap/communicator.hpp"
#include "peerheap/reduce_op.hpp"
#include "peerheap/stream.hpp"

namespace peerheap {

enum class ReduceOrder : std::uint8_t {
  by_rank,  ///< the same bits on every rank, for every algorithm and size, on GPU and CPU
  any,      ///< allows Algorithm::ring, which rounds at each hop; all ranks still get the same bits
};

/// Must be the same on all ranks.
struct AllReduceOptions {
  ReduceOp op = ReduceOp::sum;
  ReduceOrder order = ReduceOrder::by_rank;
  Algorithm algorithm = Algorithm::automatic;

  /// Replaces the communicator's cap on blocks for this call; 0 keeps it. No cap exceeds the rank's share of its GPU.
  int max_blocks = 0;
};

/// Combines every rank's `input` into every rank's `output`. Collective.
///
/// It enqueues on `stream` and returns, and can be captured in a CUDA graph. The arrays are the same or do not overlap.
/// Any memory that the rank's processor can reach will do; an array that is symmetric must be the same part of the same
/// buffer on all ranks. 16-bit floats are reduced in fp32 and rounded once.
///
/// Throws InvalidArgument before anything is written, or the communicator's failure if there has been one.
void all_reduce(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream = {},
                const AllReduceOptions& options = {});

/// The same, but only `root` gets the result. Elsewhere `output` is not looked at. Ranks may differ in
/// their kinds of memory.
void reduce(Communicator& comm, ConstArrayRef input, ArrayRef output, int root, StreamRef stream = {},
            const AllReduceOptions& options = {});

}  // namespace peerheap
