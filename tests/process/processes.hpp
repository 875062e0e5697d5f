// Ranks that are processes. Each test starts this program again as its ranks. Do not run these under MPS, where killing
// one client can break the others.
#pragma once

#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "exec/cuda/gpu.hpp"
#include "peerheap/peerheap.hpp"
#include "process/command.hpp"
#include "support/processor.hpp"

namespace peerheap::test {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// One process's part in a test.
struct Process {
  explicit Process(const CommunicatorOptions& options)
      : hosts(Communicator::from_env({.timeout = 60s, .memory = Memory::host, .on_error = [](const Error&) {}})),
        notes(hosts.allocate<std::int64_t>(1)),
        comm(join(options)),
        processor(support::Processor::make(comm.gpu())),
        stream(processor->stream()),
        array(comm.allocate<float>(50'000)) {
    processor->write(array.data(), std::vector(array.size(), 1.0F));
    barrier(hosts);
  }

  Communicator join(const CommunicatorOptions& options) {
    if (options.memory != Memory::host)
      (void)exec::open_gpu(std::nullopt, hosts.rank());  // short timeouts must not cover this
    barrier(hosts);
    return Communicator::from_env(options);
  }

  void reduce() { all_reduce(comm, array, array, stream, {.op = ReduceOp::max}); }

  /// The clock is the same in all processes, and a dead rank's memory stays readable.
  [[noreturn]] void die(std::chrono::milliseconds after = 100ms) const {
    std::this_thread::sleep_for(after);
    *notes.data() = Clock::now().time_since_epoch().count();
    (void)std::raise(SIGKILL);
    std::abort();
  }

  void expect_prompt_news_of(int victim) const {
    const std::chrono::duration<double> delay = Clock::now().time_since_epoch() - Clock::duration(*notes.peer(victim));
    std::cout << "death reported after " << delay.count() << " s\n";
    EXPECT_LT(delay, 1s);
  }

  void shrink_and_go_on(int size, std::optional<std::chrono::milliseconds> timeout = {}) {
    Communicator survivors = comm.shrink(timeout);
    const auto ones = survivors.allocate<int>(1000);
    processor->write(ones.data(), std::vector(ones.size(), 1));
    all_reduce(survivors, ones, ones, stream);
    survivors.synchronize(stream);
    EXPECT_THAT(processor->read(ones.data(), ones.size()), testing::Each(size));
  }

  Communicator hosts;
  Buffer<std::int64_t> notes;
  Communicator comm;
  std::unique_ptr<support::Processor> processor;
  StreamRef stream;
  Buffer<float> array;
};

class Processes : public testing::TestWithParam<Memory> {
 protected:
  void SetUp() override {
    if (GetParam() != Memory::host && exec::gpu_count() == 0) GTEST_SKIP() << exec::why_no_gpu();
    options.memory = GetParam();
  }

  /// As a rank, runs `body`. Otherwise starts the ranks, and expects `passing` of them to pass and the job's `status`.
  Outcome in_ranks(int ranks, int passing, int status, const std::function<void(Process&)>& body) {
    if (os::env("PEERHEAP_SIZE")) {
      Process process(options);
      body(process);
      return {};
    }
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    Outcome outcome = shell(text("timeout -k 1 50 peerheap launch --keep-going -n ", ranks, " -- ", own_program(),
                                 " --gtest_color=no --gtest_filter=", test.test_suite_name(), '.', test.name()));
    EXPECT_EQ(std::pair(outcome.count("[  PASSED  ] 1 test"), outcome.status), std::pair(passing, status))
        << outcome.output;
    if (const auto at = outcome.output.find("death reported"); at != std::string::npos) {
      std::cout << outcome.output.substr(at, outcome.output.find('\n', at) + 1 - at);
    }
    return outcome;
  }

  /// Three ranks. The victim dies while the others are in `wait`, and they go on without it.
  void kill_during(int victim, const std::string& operation, const std::function<void(Process&)>& wait) {
    const Outcome outcome = in_ranks(3, 2, 128 + SIGKILL, [&](Process& process) {
      if (process.comm.rank() == victim) process.die(1s);  // a first call may have to set up before it waits
      const auto error = expect_error<PeerLost>(
          [&] {
            wait(process);
            process.comm.synchronize(process.stream);
          },
          {text("rank ", victim, " died"), operation});
      process.expect_prompt_news_of(victim);
      EXPECT_EQ(error.rank(), victim);
      process.shrink_and_go_on(2);
    });
    EXPECT_TRUE(outcome.output.empty() || outcome.count(text("error: rank ", victim, " died")) == 2) << outcome.output;
  }

  CommunicatorOptions options{.timeout = 30s, .on_warning = [](const std::string&) {}};
};

}  // namespace peerheap::test
