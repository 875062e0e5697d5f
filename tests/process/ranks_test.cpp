// Ranks that are killed, stopped or forked.
#include <algorithm>
#include <cmath>

#include "process/processes.hpp"

namespace peerheap::test {
namespace {

INSTANTIATE_TEST_SUITE_P(, Processes, testing::Values(Memory::host, Memory::cuda, Memory::pinned),
                         [](const auto& memory) { return to_string(memory.param); });

TEST_P(Processes, ReportADeathInAnAllReduce) {
  kill_during(0, "all_reduce", [](Process& process) { process.reduce(); });
}

TEST_P(Processes, ReportADeathInAWaitForASignal) {
  kill_during(1, "wait_signal(channel 7)", [](Process& process) { wait_signal(process.comm, 1, 7, process.stream); });
}

TEST_P(Processes, ReportADeathInAWaitForAWord) {
  kill_during(1, "wait_value(until at least 1)", [](Process& process) {
    auto* word = reinterpret_cast<std::uint32_t*>(process.processor->allocate(4));
    memset32(process.comm, {word, 1}, 0, 0, 1, process.stream);
    stream_wait_value32(process.comm, {word, 1}, 0, 1, process.stream);
  });
}

TEST_P(Processes, ReportADeathInAGatherByCopies) {
  kill_during(2, "all_gather_with_progress", [](Process& process) {
    auto* words = reinterpret_cast<std::uint32_t*>(process.processor->allocate(4096));
    all_gather_with_progress(process.comm, {words, 100}, {words + 100, 300}, {words + 400, 3}, process.stream, {100})
        .wait(process.stream);
  });
}

TEST_P(Processes, ReportADeathInAReceive) {
  kill_during(1, "from rank 1, tag 3",
              [](Process& process) { recv(process.comm, process.array, 1, 3, process.stream); });
}

TEST_P(Processes, ReportADeathInAnAllocation) {
  kill_during(2, "allocate", [](Process& process) { (void)process.comm.allocate<int>(1); });
}

TEST_P(Processes, ReportADeathThatNobodyWaitsFor) {
  kill_during(1, "between operations", [](Process& process) {
    for (const auto end = Clock::now() + 20s; Clock::now() < end; std::this_thread::sleep_for(1ms))
      process.comm.synchronize();
  });
}

TEST_P(Processes, ReportADeathInTheMiddleOfAReplay) {
  in_ranks(3, 2, 128 + SIGKILL, [](Process& process) {
    const support::Work replay = process.processor->capture([&] {
      for (int i = 0; i < 200; ++i) process.reduce();
    });
    barrier(process.hosts);
    if (process.comm.rank() == 1) std::thread([&] { process.die(); }).detach();
    expect_error<PeerLost>(
        [&] {
          for (const auto end = Clock::now() + 20s; Clock::now() < end;) {
            replay();
            process.comm.synchronize(process.stream);
          }
        },
        {"rank 1 died"});
    process.expect_prompt_news_of(1);
    if (process.comm.gpu()) {
      replay();
      EXPECT_TRUE(std::ranges::all_of(process.processor->read(process.array.data(), process.array.size()),
                                      [](float x) { return std::isnan(x); }));
    }
    process.shrink_and_go_on(2);
  });
}

TEST_P(Processes, ReportADeathThatAForkedChildOutlives) {
  in_ranks(2, 1, 128 + SIGKILL, [](Process& process) {
    if (process.comm.rank() == 1) {
      if (fork() == 0) {
        std::this_thread::sleep_for(40s);
        _exit(0);
      }
      process.die();
    }
    expect_error<PeerLost>(
        [&] {
          process.reduce();
          process.comm.synchronize();
        },
        {"rank 1 died"});
    process.expect_prompt_news_of(1);
  });
}

TEST_P(Processes, AreNotDisturbedByAForkedChild) {
  in_ranks(2, 2, 0, [](Process& process) {
    const pid_t child = fork();
    if (child == 0) {
      expect_error<InvalidArgument>([&] { process.reduce(); }, {"forked"});
      process.array = {};
      process.comm.close();
      {
        const Communicator dropped = std::move(process.hosts);
      }
      _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    barrier(process.hosts);
    process.reduce();
    process.comm.synchronize();
  });
}

TEST_P(Processes, DropAStoppedRankAndTellItWhenItWakes) {
  options.timeout = 2s;
  in_ranks(3, 3, 0, [](Process& process) {
    *process.notes.data() = getpid();
    barrier(process.hosts);
    if (process.comm.rank() == 1) (void)std::raise(SIGSTOP);
    const auto reduce = [&] {
      process.reduce();
      process.comm.synchronize();
    };
    if (process.comm.rank() != 1) {
      expect_error<Timeout>(reduce, {"waiting for rank 1"});
      process.shrink_and_go_on(2, 300ms);
      // Only once: a SIGCONT during the rank's exit would cancel the stop that LeakSanitizer waits for.
      if (process.comm.rank() == 0) kill(static_cast<pid_t>(*process.notes.peer(1)), SIGCONT);
    } else {
      expect_error<Timeout>([&] { (void)process.comm.shrink(); }, {"too late"});
      expect_error<Timeout>(reduce, {"waiting for rank 1"});
    }
  });
}

/// Stops this process a moment from now, wherever its main thread has got to.
std::jthread stop_soon() {
  return std::jthread([] {
    std::this_thread::sleep_for(100ms);
    kill(getpid(), SIGSTOP);
  });
}

TEST_P(Processes, KeepARankThatStoodStillInAnAllReduceOutOfTheirBuffers) {
  if (GetParam() != Memory::host) GTEST_SKIP() << "stopping a process does not stop its kernels";
  options.timeout = 1s;
  in_ranks(2, 2, 0, [](Process& process) {
    *process.notes.data() = getpid();
    barrier(process.hosts);
    const std::jthread stopper = process.comm.rank() == 1 ? stop_soon() : std::jthread();
    if (process.comm.rank() == 0) std::this_thread::sleep_for(600ms);
    expect_error<Timeout>([&] { process.reduce(); });
    if (process.comm.rank() == 0) {
      std::fill_n(process.array.data(), process.array.size(), -5.0F);
      kill(static_cast<pid_t>(*process.notes.peer(1)), SIGCONT);
    }
    barrier(process.hosts);
    EXPECT_THAT(process.processor->read(process.array.peer(0), process.array.size()), testing::Each(-5.0F));
  });
}

TEST_P(Processes, AreNotHarmedByARankThatStoodStillInShrink) {
  options.timeout = 2s;
  in_ranks(3, 3, 0, [](Process& process) {
    *process.notes.data() = getpid();
    barrier(process.hosts);
    std::optional<Communicator> survivors;
    if (process.comm.rank() == 2) {
      const std::jthread stopper = stop_soon();
      expect_error<Timeout>([&] { (void)process.comm.shrink(500ms); });
    } else {
      std::this_thread::sleep_for(400ms);
      survivors = process.comm.shrink(500ms);
      kill(static_cast<pid_t>(*process.notes.peer(2)), SIGCONT);
    }
    barrier(process.hosts);
    if (!survivors) return;
    EXPECT_EQ(survivors->size(), 2);
    barrier(*survivors, process.stream);
    survivors->synchronize();
  });
}

TEST_P(Processes, CanTryAgainToJoinARankThatIsLate) {
  in_ranks(2, 2, 0, [](Process& process) {
    if (process.comm.rank() == 0)
      expect_error<Timeout>([] { Communicator::from_env({.timeout = 50ms, .memory = Memory::host}); });
    barrier(process.hosts);
    EXPECT_EQ(Communicator::from_env({.timeout = 10s, .memory = Memory::host}).size(), 2);
  });
}

TEST_P(Processes, TakeAnExitWithoutClosingForLeaving) {
  in_ranks(2, 1, 0, [](Process& process) {
    process.reduce();
    process.comm.synchronize();
    if (process.comm.rank() == 1) std::exit(0);  // NOLINT(concurrency-mt-unsafe)
    expect_error<PeerLost>([&] { barrier(process.hosts); }, {"rank 1 left"});
    std::this_thread::sleep_for(300ms);
    process.comm.synchronize();
    expect_error<PeerLost>(
        [&] {
          process.reduce();
          process.comm.synchronize();
        },
        {"rank 1 left", "collective 2"});
  });
}

TEST_P(Processes, TearDownInAnyOrder) {
  in_ranks(2, 2, 0, [&](Process& process) {
    std::array order{0, 1, 2};
    for (int turn = 0; turn < 6; ++turn, std::ranges::next_permutation(order)) {
      std::optional comm = Communicator::from_env(options);
      auto buffer = comm->allocate<int>(100);
      auto graph_owner = support::Processor::make(comm->gpu());
      graph_owner->write(buffer.data(), std::vector(buffer.size(), turn));
      graph_owner->capture([&] { all_reduce(*comm, buffer, buffer, graph_owner->stream()); })();
      EXPECT_THAT(graph_owner->read(buffer.data(), buffer.size()), testing::Each(2 * turn));
      for (const int part : order) {
        const int mine = (part + process.comm.rank()) % 3;
        if (mine == 0) graph_owner.reset();
        if (mine == 1) buffer = {};
        if (mine == 2) comm.reset();
      }
    }
  });
}

}  // namespace
}  // namespace peerheap::test
