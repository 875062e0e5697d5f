#include "support/stopwatch.hpp"

#include <algorithm>
#include <array>
#include <random>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "peerheap/peerheap.hpp"
#include "support/hosts.hpp"

namespace peerheap::support {

Stopwatch::Stopwatch(Communicator& comm, Communicator& hosts, Processor& processor, bool in_graph, double run_us)
    : comm_(comm),
      hosts_(hosts),
      processor_(processor),
      in_graph_(in_graph),
      run_us_(run_us),
      seed_(static_cast<std::uint64_t>(most(std::random_device()()))) {
  // Among threads on one GPU, a stream's first large memset holds up other ranks' kernels until its own have ended.
  processor_.enqueue_fill(processor_.allocate(mib), 0, mib);
  comm_.synchronize(processor_.stream());
  meet(hosts_);
}

double Stopwatch::most(double value) { return most_of_hosts(hosts_, value); }

double Stopwatch::measure(const Workload& workload) {
  const double most_calls = comm_.gpu() ? 200 : 20'000;
  int count = 1;
  Work calls = [&] {
    for (int i = 0; i < count; ++i) workload.call();
  };
  for (int guess = 0; guess < 2; ++guess) {  // the first is from a single cold call
    count = static_cast<int>(std::clamp(run_us_ * count / checked_run(workload, calls), 3.0, most_calls));
  }
  if (in_graph_) calls = processor_.capture(calls);

  std::array<double, 5> runs{};
  for (double& run : runs) run = checked_run(workload, calls) / count;
  std::ranges::sort(runs);
  return runs[runs.size() / 2];
}

double Stopwatch::checked_run(const Workload& workload, const Work& calls) {
  const Sample sample = workload.sample(++seed_);
  processor_.write(workload.input, sample.input);
  meet(hosts_);
  calls();  // warms up, and keeps the GPU busy while the host queues the timed run
  barrier(comm_, processor_.stream());
  workload.reset ? workload.reset() : processor_.enqueue_fill(workload.output, 0xFF, sample.expected.size());
  barrier(comm_, processor_.stream());
  const double microseconds = processor_.time(calls);
  comm_.synchronize(processor_.stream());

  const Bytes actual = processor_.read(static_cast<const std::byte*>(workload.output), sample.expected.size());
  const std::size_t index = first_difference(workload.type, sample.expected, actual, workload.tolerance);
  const bool wrong = index * size_of(workload.type) != actual.size();
  if (most(wrong ? 1 : 0) != 0) {
    if (!wrong) throw std::runtime_error("another rank's result is wrong");
    const auto value = [&](const Bytes& all) { return to_doubles(workload.type, all)[index]; };
    throw std::runtime_error(text("element ", index, " is ", value(actual), ", and should be within ",
                                  workload.tolerance, " of ", value(sample.expected), ", with seed ", seed_));
  }
  return most(microseconds);
}

}  // namespace peerheap::support
