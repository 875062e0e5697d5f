#pragma once

#include <vector>

#include "bench/bench.hpp"
#include "bench/report.hpp"
#include "support/nccl.hpp"
#include "support/stopwatch.hpp"

namespace peerheap::tool {

struct HaloBench {
  const BenchOptions& options;
  DataType type;
  Communicator& comm;
  support::Processor& processor;
  support::Stopwatch& stopwatch;
  const support::Nccl* nccl;

  /// Ranks form a ring, so each has two faces: contiguous ones of the given sizes, and those of apex's test.
  [[nodiscard]] std::vector<Row> run() const;
};

}  // namespace peerheap::tool
