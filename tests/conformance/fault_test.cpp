// Ranks that disagree, are late, or leave. Deaths are in tests/process.
#include <atomic>
#include <cmath>
#include <thread>

#include "base/os/wait.hpp"
#include "conformance/harness.hpp"

namespace peerheap::test {
namespace {

void reduce(Rank& rank, std::byte* data, std::size_t count, DataType type = DataType::float32,
            const AllReduceOptions& options = {}) {
  all_reduce(rank.comm, {data, count, type}, {data, count, type}, rank.stream, options);
}

TEST_P(WithPeers, ReportsDifferentOperations) {
  on_ranks([](Rank& rank) {
    expect_mismatch(rank,
                    [&](bool odd, auto* data, auto*) { odd ? barrier(rank.comm, rank.stream) : reduce(rank, data, 0); },
                    {"collective 100", "rank 1 called barrier()", "called all_reduce(sum of 0 float32"});
  });
}

TEST_P(WithPeers, ReportsCountsThatDifferByOne) {
  on_ranks([](Rank& rank) {
    expect_mismatch(rank, [&](bool odd, auto* data, auto*) { reduce(rank, data, odd ? 1025 : 1024); },
                    {"1024 float32", "1025 float32"});
  });
}

TEST_P(ThreeRanks, ReportsCountsThatTakeDifferentAlgorithms) {
  on_ranks([](Rank& rank) {
    expect_mismatch(
        rank, [&](bool odd, auto*, auto* data) { reduce(rank, data, odd ? 16 * mib : 1); },
        {"of 1 float32", "of 16777216 float32", "two_shot"}, 64 * mib);
  });
}

TEST_P(FewPeers, ReportsARingAgainstAPipeline) {
  on_ranks([](Rank& rank) {
    expect_mismatch(rank,
                    [&](bool odd, auto* data, auto*) {
                      reduce(rank, data, 1024, DataType::float32,
                             {.order = ReduceOrder::any, .algorithm = odd ? Algorithm::pipelined : Algorithm::ring});
                    },
                    {"pipelined on", "ring on"});
  });
}

TEST_P(ThreeRanks, ReportsTypesOfEqualSize) {
  on_ranks([](Rank& rank) {
    expect_mismatch(rank,
                    [&](bool odd, auto* data, auto*) {
                      reduce(rank, data, 512, odd ? DataType::float16 : DataType::bfloat16,
                             {.algorithm = Algorithm::one_shot});
                    },
                    {"512 float16", "512 bfloat16"});
  });
}

TEST_P(ThreeRanks, ReportsDifferentReductions) {
  on_ranks([](Rank& rank) {
    expect_mismatch(rank,
                    [&](bool odd, auto* data, auto*) {
                      reduce(rank, data, 512, DataType::int32,
                             {.op = odd ? ReduceOp::max : ReduceOp::sum, .algorithm = Algorithm::two_shot});
                    },
                    {"(max of", "(sum of"});
  });
}

TEST_P(ThreeRanks, ReportsSymmetricAgainstOrdinaryMemory) {
  on_ranks([](Rank& rank) {
    expect_mismatch(rank,
                    [&](bool odd, auto* ordinary, auto* symmetric) { reduce(rank, odd ? ordinary : symmetric, 8); },
                    {"ordinary memory", "symmetric buffer 1 at byte 256"});
  });
}

TEST_P(WithPeers, TouchesNoPeersBufferWhenTheBuffersDiffer) {
  on_ranks([](Rank& rank) {
    const std::array buffers{rank.comm.allocate<int>(20'000), rank.comm.allocate<int>(20'000)};
    for (const auto& buffer : buffers) rank.fill(buffer, 1);
    const auto& mine = buffers.at(rank.me == 1 ? 1 : 0);
    rank.meet();
    expect_error<Mismatch>(
        [&] { rank.run([&] { all_reduce(rank.comm, mine, mine, rank.stream, {.algorithm = Algorithm::two_shot}); }); },
        {"symmetric buffer 1", "symmetric buffer 2"});
    rank.meet();
    for (const auto& buffer : buffers) EXPECT_THAT(rank.read(buffer), testing::Each(1));
  });
}

void await_failure(const Communicator& comm) {
  os::poll_for(60s, [&] {
    comm.check();
    return false;
  });
}

TEST_P(TwoRanks, GivesPreparedWorkANewTimeout) {
  on_ranks([&](Rank& rank) {
    const auto x = rank.ordinary<float>(8);
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    const Work enqueue = rank.prepare([&] { all_reduce(rank.comm, x, x, stream); });
    expect_error<InvalidArgument>([&] { rank.comm.set_timeout(0ms); }, {"the timeout is 0 s"});
    rank.comm.set_timeout(50ms);
    rank.comm.set_timeout(1h);
    if (rank.me == 1) std::this_thread::sleep_for(200ms);
    enqueue();
    rank.comm.synchronize(stream);
    rank.comm.set_timeout(rank.me == 0 ? 50ms : 1h);
    if (rank.me == 0) {
      enqueue();
      expect_error<Timeout>([&] { rank.comm.synchronize(stream); }, {"after 0.05 s waiting for rank 1"});
    }
    expect_error<Timeout>([&] { await_failure(rank.comm); }, {"waiting for rank 1"});
  });
}

// On a GPU most of the waiting threads know only a copy of the timeout.
TEST_P(TwoRanks, FollowsATimeoutThatChangesWhileAWholeGridWaits) {
  on_ranks([&](Rank& rank) {
    const auto x = rank.ordinary<float>(32 * kib);
    rank.fill(x, 1.0F);
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    const Work enqueue = rank.prepare([&] { all_reduce(rank.comm, x, x, stream, {.algorithm = Algorithm::push}); });
    const auto change_while_waiting = [&](os::Duration from, os::Duration to) {
      rank.comm.set_timeout(from);
      enqueue();
      std::this_thread::sleep_for(100ms);
      rank.comm.set_timeout(to);
      rank.comm.synchronize(stream);
    };
    rank.meet();
    if (rank.me == 1) std::this_thread::sleep_for(1500ms);
    change_while_waiting(1s, 1h);
    EXPECT_THAT(rank.read(x), testing::Each(2.0F));
    rank.meet();
    expect_error<Timeout>([&] { rank.me == 0 ? change_while_waiting(1h, 50ms) : await_failure(rank.comm); },
                          {"after 0.05 s waiting for rank 1"});
  });
}

TEST_P(ThreeRanks, EndsEveryWaitWhenOneAborts) {
  options.timeout = 1h;
  on_ranks([&](Rank& rank) {
    const auto x = rank.ordinary<float>(8);
    rank.fill(x, 1.0F);
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    rank.comm.check();
    const Work enqueue = rank.prepare([&] { all_reduce(rank.comm, x, x, stream); });
    if (rank.me != 2) enqueue();
    rank.meet();
    if (rank.me == 1) rank.comm.abort();
    if (rank.me == 2) expect_error<PeerLost>([&] { await_failure(rank.comm); }, {"rank 1 aborted"});
    const auto error = expect_error<PeerLost>([&] { rank.comm.synchronize(stream); }, {"rank 1 aborted"});
    EXPECT_EQ(error.rank(), 1);
    if (rank.me != 2) {
      EXPECT_THAT(rank.read(x), testing::Each(IsNan()));
    }
    rank.comm.abort();
  });
}

TEST_P(ThreeRanks, TimesOutFillsOutputsWithNanAndStaysUsable) {
  std::atomic<int> reports = 0;
  options.timeout = 1s;
  options.workspace_bytes = mib;
  options.on_error = [&](const Error& error) { reports += error.rank() == 1 ? 1 : 100; };
  on_ranks([&](Rank& rank) {
    const auto failed = rank.comm.allocate<float>(100'001);
    const auto pieces = rank.ordinary<float>(300'001);
    const auto fetched = rank.ordinary<float>(100'001);
    const auto integers = rank.ordinary<int>(10);
    for (const auto array : {failed.slice(0, failed.size()), pieces, fetched}) rank.fill(array, 1.0F);
    rank.fill(integers, 1);
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    rank.run([&] { barrier(rank.comm, rank.stream); });

    const Work enqueue = rank.prepare([&] {
      all_reduce(rank.comm, failed, failed, stream);
      all_reduce(rank.comm, pieces, pieces, stream);
      all_reduce(rank.comm, integers, integers, stream);
      get(rank.comm, fetched, failed, 1, stream);
    });
    if (rank.me != 1) {
      enqueue();
      const auto error = expect_error<Timeout>([&] { rank.comm.synchronize(stream); },
                                               {"after 1 s waiting for rank 1 in all_reduce", "collective 2"});
      EXPECT_EQ(std::tuple(error.rank(), error.operation(), error.sequence()), std::tuple(1, "all_reduce", 2));
      for (const auto array : {failed.slice(0, failed.size()), pieces, fetched})
        EXPECT_THAT(rank.read(array), testing::Each(IsNan()));
      EXPECT_THAT(rank.read(integers), testing::Each(1));
    }
    rank.meet();
    expect_error<Timeout>([&] { rank.run_alone([&] { all_reduce(rank.comm, failed, failed, rank.stream); }); },
                          {"waiting for rank 1"});

    Communicator again = rank.comm.shrink();
    EXPECT_EQ(again.size(), 3);
    all_reduce(again, integers, integers, rank.stream);
    again.synchronize(rank.stream);
    EXPECT_THAT(rank.read(integers), testing::Each(3));
  });
  EXPECT_EQ(reports, ranks_here());
}

TEST_P(ThreeRanks, KeepsALateRankOutOfTheBuffersOfThoseThatGaveUp) {
  options.timeout = 1s;
  on_ranks([](Rank& rank) {
    const auto buffer = rank.comm.allocate<int>(20'000);
    const StreamRef stream = rank.processor.new_stream();
    Communicator gate = rank.comm.split(rank.me).value();  // NOLINT(bugprone-unchecked-optional-access)
    rank.fill(buffer, 1);
    rank.meet();
    // Rank 1 queues its call before it can know better. The gate holds it until its own deadline, after the others'.
    if (rank.me != 1) all_reduce(rank.comm, buffer, buffer, stream, {.algorithm = Algorithm::two_shot});
    if (rank.me == 1) {
      std::this_thread::sleep_for(500ms);
      wait_signal(gate, 0, 0, stream);
      all_reduce(rank.comm, buffer, buffer, stream, {.algorithm = Algorithm::two_shot});
    }
    expect_error<Timeout>([&] { rank.comm.synchronize(stream); }, {"waiting for rank 1"});
    if (rank.me == 1) expect_error<Timeout>([&] { gate.synchronize(); }, {"in wait_signal"});
    rank.meet();
    EXPECT_THAT(rank.read(buffer), testing::Each(1));
  });
}

TEST_P(ThreeRanks, WaitsForALateRankWithinTheDeadline) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(100);
    rank.fill(array, 1);
    const Work reduce = rank.prepare([&] { all_reduce(rank.comm, array, array, rank.stream); });
    if (rank.me == 1) std::this_thread::sleep_for(300ms);
    rank.run_alone(reduce);
    EXPECT_THAT(rank.read(array), testing::Each(3));
  });
}

TEST_P(ThreeRanks, CallsTheHandlerWithoutBeingAsked) {
  std::atomic<int> reports = 0;
  options.on_error = [&](const Error& error) { reports += dynamic_cast<const Mismatch*>(&error) != nullptr ? 1 : 0; };
  on_ranks([&](Rank& rank) {
    const auto array = rank.ordinary<int>(3);
    const auto part = array.first(static_cast<std::size_t>(rank.me));
    const StreamRef stream = rank.processor.new_stream();
    // The gate holds each rank's call until all have queued theirs. After that nothing touches the communicator.
    Communicator gate = rank.comm.split(rank.me).value();  // NOLINT(bugprone-unchecked-optional-access)
    wait_signal(gate, 0, 0, stream);
    all_reduce(rank.comm, part, part, stream);
    rank.meet();
    signal(gate, 0, 0, rank.stream);
    EXPECT_TRUE(os::poll_for(10s, [&] { return reports == ranks_here(); }));
  });
}

TEST_P(WithPeers, MindsARankThatLeftOnlyWhenWaitingForIt) {
  options.timeout = 60s;
  on_ranks([](Rank& rank) {
    const auto array = rank.comm.allocate<float>(100);
    if (rank.me == 1) {
      rank.run_alone([&] { signal(rank.comm, 0, 0, rank.stream); });
      rank.comm.close();
    }
    rank.meet();
    if (rank.me == 0) rank.run_alone([&] { wait_signal(rank.comm, 1, 0, rank.stream); });
    if (rank.me != 1) rank.comm.synchronize();
    rank.meet();
    if (rank.me != 1) {
      const auto error =
          expect_error<PeerLost>([&] { rank.run_alone([&] { all_reduce(rank.comm, array, array, rank.stream); }); },
                                 {"rank 1 left", "all_reduce", "collective 1"});
      EXPECT_EQ(error.rank(), 1);
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace peerheap::test
