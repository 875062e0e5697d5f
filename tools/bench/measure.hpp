#pragma once

#include "bench/bench.hpp"
#include "bench/report.hpp"
#include "peerheap/communicator.hpp"
#include "support/processor.hpp"

namespace peerheap::tool {

/// One rank's part in a benchmark. `hosts` has the same ranks as `comm`, on the CPU.
Report measure(const BenchOptions& options, Communicator& comm, Communicator& hosts, support::Processor& processor);

}  // namespace peerheap::tool
