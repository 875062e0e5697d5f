// `peerheap status`, run beside ranks that are stuck. It may also show other jobs of the machine.
#include <unistd.h>

#include <future>

#include "base/text.hpp"
#include "bootstrap/join.hpp"
#include "exec/cuda/gpu.hpp"
#include "peerheap/peerheap.hpp"
#include "process/command.hpp"
#include "support/processor.hpp"

namespace peerheap::test {
namespace {

using namespace std::chrono_literals;

/// Asks until the ranks have got to where they are stuck.
void expect_status(std::initializer_list<std::string> phrases) {
  Outcome outcome;
  os::poll_for(20s, [&] {
    outcome = shell("peerheap status");
    return std::ranges::all_of(phrases, [&](const std::string& phrase) { return outcome.count(phrase) != 0; });
  });
  EXPECT_EQ(outcome.status, 0);
  for (const std::string& phrase : phrases) EXPECT_THAT(outcome.output, testing::HasSubstr(phrase));
}

std::string heading(int rank) { return text("  rank ", rank, ", process ", ::getpid(), "\n    "); }

class Status : public testing::TestWithParam<Memory> {};

INSTANTIATE_TEST_SUITE_P(, Status, testing::Values(Memory::host, Memory::cuda),
                         [](const auto& memory) { return to_string(memory.param); });

TEST_P(Status, ShowsWhomEachRankWaitsForAndItsLastCalls) {
  if (GetParam() != Memory::host && exec::gpu_count() == 0) GTEST_SKIP() << exec::why_no_gpu();
  const ThreadRanks ranks(4);
  std::promise<void> looked;
  const auto life = [&](int rank) {
    auto comm = Communicator::from_threads(ranks, rank, {.timeout = 60s, .memory = GetParam()});
    const auto processor = support::Processor::make(comm.gpu());
    const StreamRef stream = processor->stream();
    const auto x = comm.allocate<float>(100);
    connect(comm, rank ^ 1);
    for (int i = 0; i < 10; ++i) all_reduce(comm, x, x, stream);
    comm.synchronize(stream);
    if (rank == 1) wait_signal(comm, 2, 7, stream);
    if (rank == 2) {
      recv(comm, x.slice(0, 5), 3, 9, stream);
      signal(comm, 1, 7, stream);
    }
    if (rank == 3) {
      looked.get_future().wait();
      send(comm, x.slice(0, 5), 2, 9, stream);
    }
    barrier(comm, stream);
    comm.synchronize(stream);
    (void)comm.allocate<int>(1);  // so that no processor is destroyed while a kernel waits
  };
  std::vector<std::jthread> threads(4);
  for (int rank = 0; auto& thread : threads) thread = std::jthread(life, rank++);
  // On the CPU one thread waits for the ranks in turn.
  const std::string late = GetParam() == Memory::host ? "rank 1" : "ranks 1, 2, 3";
  expect_status({", of 4 ranks\n" + heading(0) + "waits for " + late + " in barrier, collective 11\n",
                 "    11 calls, ending with 7 x all_reduce(100 float32), barrier()\n",
                 heading(1) + "waits for rank 2 in wait_signal(channel 7), number 1\n", ", wait_signal(peer 2)",
                 heading(2) + "waits for rank 3 in recv(tag 9), message 1\n", ", recv(5 float32, peer 3)",
                 heading(3) + "waits for nobody\n    10 calls, ending with 8 x all_reduce(100 float32)\n"});
  looked.set_value();
}

TEST(HostStatus, ShowsAWaitInSetUpAndThenTheFailure) {
  const ThreadRanks ranks(2);
  const CommunicatorOptions options{.timeout = 60s, .memory = Memory::host, .on_error = [](const Error&) {}};
  auto stuck = std::async(std::launch::async, [&] {
    auto comm = Communicator::from_threads(ranks, 0, options);
    expect_error<PeerLost>([&] { (void)comm.allocate<int>(1); });
    return comm;
  });
  expect_status({heading(0) + "waits for rank 1 in init\n  no word of rank 1: not started"});
  auto comm = Communicator::from_threads(ranks, 1, options);
  expect_status({heading(0) + "waits for rank 1 in allocate\n    no calls\n" + heading(1) + "waits for nobody\n"});
  comm.close();
  expect_status({heading(0) + "has failed: rank 1 left while rank 0 was in allocate\n    no calls\n"});
  stuck.wait();
}

TEST(HostStatus, NamesRanksThatHaveNotJoinedAndAProcessThatIsStopped) {
  expect_outcome(R"(PEERHEAP_JOB=$$ PEERHEAP_SIZE=3 PEERHEAP_RANK=1 PEERHEAP_MEMORY=host PEERHEAP_TIMEOUT=60 \
                      example-all-reduce &
                    until peerheap status | grep -A1 "rank 1, process $!"; do kill -0 $! || exit 1; done
                    kill -STOP $!
                    while grep -qv ') T' /proc/$!/task/*/stat; do :; done  # each thread stops when it next runs
                    peerheap status | grep "^process $! "
                    kill -KILL $!)",
                 0, {"waits for ranks 0, 2 to join, in init", "does not answer, and may be stopped"});
  expect_outcome("peerheap status now", 2, {"takes no arguments"});
}

}  // namespace
}  // namespace peerheap::test
