// What a communicator costs beside its operations' time on the GPU: start-up, fixed memory, and the host's time a call.
// Prints JSON.
//
//   peerheap launch -n 8 -- build/bin/bench-overheads
#include <algorithm>
#include <array>
#include <cstdio>

#include "base/sizes.hpp"
#include "exec/cuda/gpu.hpp"
#include "peerheap/peerheap.hpp"
#include "report.hpp"
#include "runtime/context.hpp"
#include "support/cuda_check.hpp"
#include "support/stopwatch.hpp"

namespace {

using namespace peerheap;
using support::check_cuda;

__global__ void empty() {}

double free_mib() {
  std::size_t free = 0;
  std::size_t total = 0;
  check_cuda(cudaMemGetInfo(&free, &total));
  return static_cast<double>(free) / mib;
}

class Overheads {
 public:
  Overheads() : hosts_(Communicator::from_env({.timeout = std::chrono::seconds(60), .memory = Memory::host})) {
    check_cuda(cudaSetDevice(hosts_.rank() % std::max(exec::gpu_count(), 1)));
    empty<<<1, 32>>>();
    check_cuda(cudaDeviceSynchronize());
  }

  void run() {
    Communicator first = start("first communicator");
    const Communicator second = start("second communicator");
    const auto processor = support::Processor::make(first.gpu());
    const StreamRef stream = processor->stream();
    constexpr std::size_t count = 512;
    const support::Sample sample = support::Sample::make(DataType::bfloat16, ReduceOp::sum, count, first, 1);
    const ArrayRef input(processor->allocate(sample.input.size()), count, DataType::bfloat16);
    const ArrayRef output(processor->allocate(sample.input.size()), count, DataType::bfloat16);
    processor->write(input.data(), sample.input);

    // Taken in turns, so that both see the same state of the machine.
    std::array<double, 21> launches{};
    std::array<double, 21> reduces{};
    for (std::size_t run = 0; run < launches.size(); ++run) {
      launches.at(run) = host_time_a_call(first, stream, [&] { empty<<<1, 32, 0, stream.cuda()>>>(); });
      reduces.at(run) = host_time_a_call(first, stream, [&] { all_reduce(first, input, output, stream); });
    }
    if (processor->read(static_cast<std::byte*>(output.data()), sample.expected.size()) != sample.expected) {
      throw std::runtime_error("the result is wrong");
    }
    std::ranges::sort(launches);
    std::ranges::sort(reduces);
    note("host time of an eager all-reduce of 1 KiB", reduces[10], "us");
    note("host time of the launch of an empty kernel", launches[10], "us");
    const bool shared = detail::context_of(first).topology().neighbours.on_gpu > 1;
    if (hosts_.rank() == 0) print_report({processor->name(), first.size(), shared}, results_);
  }

 private:
  void note(const std::string& what, double value, const char* unit) {
    results_.push_back(Json::object({{"what", what}, {"value", value}, {"unit", unit}}));
  }

  /// The time that `work` takes on the slowest rank, in microseconds.
  double slowest(const support::Work& work) {
    barrier(hosts_);
    double time = clock_->time(work);
    all_reduce(hosts_, {&time, 1}, {&time, 1}, {}, {.op = ReduceOp::max});
    return time;
  }

  Communicator start(const char* name) {
    barrier(hosts_);
    const double before = free_mib();
    std::vector<Communicator> made;
    const double time = slowest(
        [&] { made.push_back(Communicator::from_env({.timeout = std::chrono::seconds(10), .memory = Memory::cuda})); });
    const double taken = (before - free_mib()) / detail::context_of(made.front()).topology().neighbours.on_gpu;
    note(text("start-up of a ", name), time / 1e3, "ms");
    note(text("GPU memory a rank for a ", name), taken, "MiB");
    return std::move(made.front());
  }

  double host_time_a_call(Communicator& comm, StreamRef stream, const support::Work& call) {
    constexpr int calls = 200;  // too few to fill the stream's queue
    const double time = slowest([&] {
      for (int i = 0; i < calls; ++i) call();
    });
    comm.synchronize(stream);
    return time / calls;
  }

  Communicator hosts_;
  std::vector<Json> results_;
  std::unique_ptr<support::Processor> clock_ = support::make_cpu_processor();
};

}  // namespace

int main() try { Overheads().run(); } catch (const std::exception& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
