#pragma once

#include <cstdint>
#include <functional>

#include "peerheap/communicator.hpp"
#include "support/processor.hpp"
#include "support/reference.hpp"

namespace peerheap::support {

/// An operation to time. Every call of it leaves the same result in `output`.
struct Workload {
  DataType type;
  void* input;
  void* output;
  std::function<Sample(std::uint64_t seed)> sample;
  Work call;
  double tolerance = 0;
  Work reset{};  // queues what spoils the output before a timed run; by default it is filled with NaN
};

/// Times operations on all ranks together.
class Stopwatch {
 public:
  static constexpr double usual_run_us = 20'000;

  /// `hosts` has the same ranks as `comm`.
  Stopwatch(Communicator& comm, Communicator& hosts, Processor& processor, bool in_graph, double run_us = usual_run_us);

  /// Microseconds a call: the median of several runs of many calls, each run as long as its slowest rank took.
  /// Each run gets new random data and a poisoned output. Throws on all ranks if a result is wrong on any.
  double measure(const Workload& workload);

  /// The largest of the ranks' values.
  double most(double value);

 private:
  double checked_run(const Workload& workload, const Work& calls);

  Communicator& comm_;
  Communicator& hosts_;
  Processor& processor_;
  bool in_graph_;
  double run_us_;
  std::uint64_t seed_;
};

}  // namespace peerheap::support
