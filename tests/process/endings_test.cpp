// Ranks that exit, are dropped, or wait for one that is stopped.
#include "process/processes.hpp"

namespace peerheap::test {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): `exit` is what is tested

TEST_P(Processes, FinishWhatTheyHaveQueuedWhenTheyExit) {
  in_ranks(2, 1, 0, [](Process& process) {
    const StreamRef stream = process.processor->new_stream();
    if (process.comm.rank() == 0) std::this_thread::sleep_for(500ms);
    all_reduce(process.comm, process.array, process.array, stream);
    if (process.comm.rank() == 1) std::exit(0);
    process.comm.synchronize(stream);
    EXPECT_THAT(process.processor->read(process.array.data(), process.array.size()), testing::Each(2.0F));
  });
}

TEST_P(Processes, ExitWithStatus1AfterAFailureThatNoCallHasThrown) {
  for (const bool destroys : {false, true}) {
    if (os::env("PEERHEAP_SIZE") && destroys != os::env("DESTROYS").has_value()) continue;
    if (destroys) setenv("DESTROYS", "1", 1);
    const Outcome outcome = in_ranks(2, 1, 1, [&](Process& process) {
      const StreamRef stream = process.processor->new_stream();
      const auto part = process.array.slice(0, process.comm.rank() == 0 ? 10 : 11);
      all_reduce(process.comm, part, part, stream);
      if (process.comm.rank() == 0) return (void)expect_error<Mismatch>([&] { process.comm.close(); });
      if (destroys) (void)Communicator(std::move(process.comm));
      std::exit(0);
    });
    unsetenv("DESTROYS");
    EXPECT_TRUE(outcome.output.empty() || outcome.count("no call raised this failure: ranks disagree") == 1)
        << outcome.output;
  }
}

// NOLINTEND(concurrency-mt-unsafe)

TEST_P(Processes, CannotWriteToTheSurvivorsBuffersOnceTheyAreDropped) {
  in_ranks(4, 4, 0, [](Process& process) {
    const int me = process.comm.rank();
    const auto expect_everywhere = [&](int survivors, float value) {
      for (int rank = 0; rank < survivors; ++rank) {
        EXPECT_THAT(process.processor->read(process.array.peer(rank), process.array.size()),
                    testing::Each(value + static_cast<float>(rank)));
      }
    };
    const auto fill = [&](float* data, float value) {
      process.processor->write(data, std::vector(process.array.size(), value));
    };
    std::optional<Communicator> latest;
    for (const int survivors : {3, 2}) {  // the second round drops a rank that has the buffer's second memory
      const auto before = static_cast<float>(10 * survivors);
      if (me < survivors) fill(process.array.data(), before + static_cast<float>(me));
      barrier(process.hosts);
      if (me < survivors) latest = (latest ? *latest : process.comm).shrink(500ms);
      barrier(process.hosts);
      for (int rank = 0; rank < survivors && me >= survivors; ++rank) fill(process.array.peer(rank), -1.0F);
      barrier(process.hosts);
      if (me < survivors) expect_everywhere(survivors, before);
      barrier(process.hosts);
      if (me < survivors) fill(process.array.data(), static_cast<float>(me));
      barrier(process.hosts);
      if (me < survivors) expect_everywhere(survivors, 0.0F);
      barrier(process.hosts);
    }
    if (me >= 2)
      expect_error<PeerLost>([&] { (me == 3 ? process.comm : latest.value()).close(); }, {"went on without"});
  });
}

TEST_P(Processes, MoveNoBufferUnderARequestOfAnotherCommunicator) {
  options.timeout = 2s;
  in_ranks(3, 3, 0, [](Process& process) {
    const int me = process.comm.rank();
    std::optional<Communicator> pair = process.comm.split(me < 2 ? std::optional(0) : std::nullopt);
    if (!pair) {
      barrier(process.hosts);
      expect_error<PeerLost>([&] { process.comm.close(); }, {"went on without"});
      return;
    }
    const std::span<float> first(process.array.data(), 1);
    process.processor->write(first.data(), std::vector{static_cast<float>(me)});
    const Request request = me == 0 ? irecv(*pair, first, 1, 0, process.stream) : Request();
    expect_error<Timeout>([&] { (void)process.comm.shrink(500ms); }, {"a request of another communicator still uses"});
    if (me == 1) send(*pair, first, 0, 0, process.stream);
    pair->synchronize();
    EXPECT_EQ(process.comm.shrink(500ms).size(), 2);
    EXPECT_THAT(process.processor->read(first.data(), 1), testing::Each(1.0F));
    barrier(process.hosts);
  });
}

TEST_P(Processes, AreToldAtOnceWhenTheRankThatTheyWaitForDropsThem) {
  in_ranks(3, 3, 0, [](Process& process) {
    if (process.comm.rank() == 0) return process.shrink_and_go_on(1, 300ms);
    const auto wait = [&] {
      process.reduce();
      process.comm.synchronize(process.stream);
    };
    expect_error<PeerLost>(wait, {"rank 0 called shrink, and went on without ranks 1, 2"});
  });
}

TEST_P(Processes, BlameTheStoppedRankAtTheEndOfAChainOfWaits) {
  options.timeout = 2s;
  in_ranks(3, 3, 0, [](Process& process) {
    const int me = process.comm.rank();
    *process.notes.data() = getpid();
    barrier(process.hosts);
    if (me == 2) (void)std::raise(SIGSTOP);
    if (me == 1) std::this_thread::sleep_for(1s);  // so that rank 0 is the one to time out
    const auto wait = [&] {
      wait_signal(process.comm, (me + 1) % 3, 0, process.stream);
      process.comm.synchronize(process.stream);
    };
    const auto error =
        expect_error<Timeout>(wait, {"rank 1 waits for rank 2 in wait_signal", "rank 2 does not answer"});
    EXPECT_EQ(error.rank(), 2);
    if (me == 0) kill(static_cast<pid_t>(*process.notes.peer(2)), SIGCONT);
  });
}

TEST_P(Processes, ReportAnAllocationAgainstAnAllReduce) {
  in_ranks(2, 2, 0, [](Process& process) {
    const auto call = [&] {
      process.comm.rank() == 0 ? (void)process.comm.allocate<int>(1) : process.reduce();
      process.comm.synchronize(process.stream);
    };
    expect_error<Mismatch>(call, {"rank 0 called allocate, and rank 1 called all_reduce"});
  });
}

}  // namespace
}  // namespace peerheap::test
