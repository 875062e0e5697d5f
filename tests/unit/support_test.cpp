// CPU streams, and the checks that the benchmarks rely on.
#include <atomic>
#include <future>
#include <thread>

#include "expect.hpp"
#include "peerheap/peerheap.hpp"
#include "support/stopwatch.hpp"

namespace peerheap::test {
namespace {

TEST(CpuStream, RunsTasksInOrderAndKeepsTheFirstException) {
  CpuStream stream;
  std::vector<int> order;
  for (int i = 0; i < 3; ++i) {
    stream.enqueue([&order, i] {
      order.push_back(i);
      if (i > 0) throw Error("task " + std::to_string(i));
    });
  }
  expect_error<Error>([&] { stream.synchronize(); }, {"task 1"});
  EXPECT_THAT(order, testing::ElementsAre(0, 1, 2));
  EXPECT_NO_THROW(stream.synchronize());
}

TEST(CpuStream, FinishesItsQueueAfterItsDestructor) {
  std::promise<void> destroyed;
  auto finished = std::make_shared<std::promise<void>>();
  auto done = finished->get_future();
  CpuStream().enqueue([gate = destroyed.get_future().share(), finished] {
    gate.wait();
    finished->set_value();
  });
  destroyed.set_value();
  EXPECT_EQ(done.wait_for(std::chrono::seconds(10)), std::future_status::ready);
}

TEST(CpuStream, KeepsABufferMappedForTheWorkThatItHolds) {
  CpuStream stream;
  std::promise<void> dropped;
  int seen = 0;
  {
    const auto buffer = Communicator::from_threads(ThreadRanks(1), 0, {.memory = Memory::host}).allocate<int>(1);
    *buffer.data() = 7;
    stream.enqueue([&seen, data = buffer.data(), gate = dropped.get_future().share()] {
      gate.wait();
      seen = *data;
    });
  }
  dropped.set_value();
  stream.synchronize();
  EXPECT_EQ(seen, 7);
}

TEST(CpuStream, RefusesACollectiveFromInsideATask) {
  auto comm = Communicator::from_threads(ThreadRanks(1), 0, {.memory = Memory::host});
  CpuStream stream;
  stream.enqueue([&] { barrier(comm); });
  expect_error<InvalidArgument>([&] { stream.synchronize(); }, {"pass the stream instead"});
}

void fail_after_the_communicator_is_gone() {
  CpuStream stream;
  std::promise<void> gone;
  std::atomic<int> reports = 0;
  {
    auto comm = Communicator::from_threads(ThreadRanks(1), 0,
                                           {.timeout = std::chrono::milliseconds(20),
                                            .memory = Memory::host,
                                            .on_error = [&](const Error&) { ++reports; }});
    stream.enqueue([gate = gone.get_future().share()] { gate.wait(); });
    wait_signal(comm, 0, 0, stream);
  }
  gone.set_value();
  stream.synchronize();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  std::exit(2 * reports);  // NOLINT(concurrency-mt-unsafe): the process is the test's own
}

TEST(CpuStream, LeavesTheFailureOfACommunicatorThatIsGoneToTheExitStatusAndNotItsHandler) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(fail_after_the_communicator_is_gone(), testing::ExitedWithCode(1), "no call raised this failure");
}

TEST(Stopwatch, RefusesToTimeAWrongResult) {
  auto comm = Communicator::from_threads(ThreadRanks(1), 0, {.memory = Memory::host});
  const auto processor = support::make_cpu_processor();
  support::Stopwatch stopwatch(comm, comm, *processor, false);
  std::vector<float> input(100);
  std::vector<float> output(100);
  std::size_t count = 100;
  const support::Workload workload{
      DataType::float32,
      input.data(),
      output.data(),
      [](std::uint64_t seed) { return support::Sample::alone(DataType::float32, 100, seed); },
      [&] { all_reduce(comm, {input.data(), count}, {output.data(), count}); },
      0.001};
  EXPECT_GT(stopwatch.measure(workload), 0);
  count = 99;
  expect_error<std::runtime_error>([&] { stopwatch.measure(workload); },
                                   {"element 99 is ", "nan, and should be within 0.001 of"});
}

}  // namespace
}  // namespace peerheap::test
