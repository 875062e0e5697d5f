// The operations whose races have cases of their own.
#pragma once

#include <vector>

#include "base/algorithms.hpp"
#include "bench/bench.hpp"
#include "bench/report.hpp"
#include "support/nccl.hpp"
#include "support/stopwatch.hpp"

namespace peerheap::tool {

struct Track {
  const BenchOptions& options;
  DataType type;
  Communicator& comm;
  support::Processor& processor;
  support::Stopwatch& stopwatch;
  const support::Nccl* nccl;

  /// A rank's random array.
  [[nodiscard]] support::Bytes values(std::size_t bytes, int rank, std::uint64_t seed) const {
    const std::uint64_t own_seed = (seed * rank_limit) + static_cast<unsigned>(rank);
    return support::Sample::alone(type, bytes / size_of(type), own_seed).input;
  }

  /// For a sum by this algorithm.
  [[nodiscard]] double tolerance(Algorithm algorithm) const {
    return order_of(algorithm) == ReduceOrder::any ? support::reordering_tolerance(type, comm.size()) : 0;
  }

  /// A plain copy, on all ranks at once. Some may have no bytes.
  [[nodiscard]] double time_copy(std::byte* to, std::byte* from, std::size_t bytes) const {
    const auto sample = [&](std::uint64_t seed) { return support::Sample::alone(type, bytes / size_of(type), seed); };
    return stopwatch.measure({type, from, to, sample, [&] {
                                if (bytes != 0) processor.enqueue_copy(to, from, bytes);
                              }});
  }
};

/// An input and an output in each kind of memory.
struct Arenas {
  using Pair = std::pair<std::byte*, std::byte*>;
  Pair ordinary;
  Pair symmetric;

  [[nodiscard]] Pair of(Buffers buffers) const { return buffers == Buffers::ordinary ? ordinary : symmetric; }
};

/// Those that `race_collective` takes, by their names on the command line.
std::optional<Operation> collective_named(std::string name);

/// A size is that of one shard: what a rank gives to a gather, gets from a scatter, or sends to each in an all-to-all.
std::vector<Row> race_collective(const Track& track, Operation operation, const Arenas& arenas);

/// Ranks form a ring, so each has two faces: contiguous ones of the given sizes, and those of apex's test.
std::vector<Row> race_halos(const Track& track);

/// Dispatch and combine together, with random routing. The plain copy is two of all rows.
std::vector<Row> race_experts(const Track& track);

/// Ranks form pairs, which exchange messages or send them one way. One that is left over exchanges with itself.
std::vector<Row> race_messages(const Track& track);

}  // namespace peerheap::tool
