// Calls that follow each other with no host in between: replays, reused slots, counters that wrap, several streams.
#include <algorithm>
#include <random>
#include <thread>

#include "conformance/harness.hpp"
#include "kernel/packet.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

/// All-reduces of mixed sizes and algorithms, each on its own part of one array.
class Program {
 public:
  Program(Rank& rank, Communicator& comm, int calls, std::uint32_t seed) : rank_(rank), comm_(comm) {
    const std::vector<Algorithm> algorithms = algorithms_of(Operation::all_reduce, ReduceOrder::any);
    std::mt19937 random(seed);
    std::size_t total = 0;
    for (int i = 0; i < calls; ++i) {
      const std::size_t count = random() % (std::size_t{2} << (random() % (rank.size > 8 ? 10 : 16)));
      calls_.push_back({total, count, algorithms.at(random() % algorithms.size()), random() % 2 == 0});
      total += round_up(count, 4);
    }
    symmetric_ = comm.allocate<int>(total);
    ordinary_ = rank.ordinary<int>(total);
  }

  void load(int round) {
    round_ = round;
    std::vector<int> values(ordinary_.size());
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = value(i) + comm_.rank();
    rank_.processor.write(ordinary_.data(), values);
    rank_.processor.write(symmetric_.data(), values);
  }

  void enqueue(const std::function<StreamRef()>& stream) {
    for (const Call& call : calls_) {
      const std::span<int> part = array(call).subspan(call.offset, call.count);
      all_reduce(comm_, part, part, stream(), {.order = order_of(call.algorithm), .algorithm = call.algorithm});
    }
  }

  void enqueue() {
    enqueue([this] { return rank_.stream; });
  }

  void check() {
    const std::array results{rank_.read(ordinary_), rank_.read(symmetric_)};
    const int ranks = comm_.size();
    std::size_t wrong = 0;
    for (const Call& call : calls_) {
      for (std::size_t i = call.offset; i < call.offset + call.count; ++i) {
        wrong += results.at(call.symmetric ? 1 : 0)[i] != (ranks * value(i)) + (ranks * (ranks - 1) / 2) ? 1U : 0U;
      }
    }
    EXPECT_EQ(wrong, 0) << "in round " << round_;
  }

 private:
  struct Call {
    std::size_t offset;
    std::size_t count;
    Algorithm algorithm;
    bool symmetric;
  };

  [[nodiscard]] int value(std::size_t index) const { return static_cast<int>(index % 1009) + (round_ * 1013); }
  [[nodiscard]] std::span<int> array(const Call& call) const {
    return call.symmetric ? symmetric_.slice(0, symmetric_.size()) : ordinary_;
  }

  Rank& rank_;
  Communicator& comm_;
  std::vector<Call> calls_;
  Buffer<int> symmetric_;
  std::span<int> ordinary_;
  int round_ = 0;
};

void dawdle(const Rank& rank, int round) {
  if (round % rank.size == rank.me) std::this_thread::sleep_for(std::chrono::microseconds(round * 37 % 500));
}

TEST_P(Anywhere, ReplaysWithNewInputsBetweenEagerCalls) {
  on_ranks([](Rank& rank) {
    Program program(rank, rank.comm, 25, 1);
    const Work replay = rank.prepare([&] { program.enqueue(); });
    for (int round = 0; round < rounds(40, 10'000); ++round) {
      program.load(round);
      dawdle(rank, round);
      replay();
      if (round % 3 == 0) barrier(rank.comm, rank.stream);
      rank.comm.synchronize(rank.stream);
      program.check();
    }
  });
}

TEST_P(WithPeers, SurvivesCountersThatPassThirtyTwoBits) {
  on_ranks([](Rank& rank) {
    Program program(rank, rank.comm, 16, 2);
    const auto mark = rank.comm.allocate<int>(1);
    const auto mine = rank.ordinary<int>(1);
    const Work replay = rank.prepare([&] {
      program.enqueue();
      put_signal(rank.comm, mark, mine, rank.next, 5, rank.stream);
      wait_signal(rank.comm, rank.previous, 5, rank.stream);
    });
    int round = 0;
    for (const std::uint64_t limit : {std::uint64_t{1} << 31, std::uint64_t{1} << 32}) {
      rank.skip_to(limit - 2);
      for (const int last = round + 4; round < last; ++round) {
        program.load(round);
        rank.fill(mine, round);
        if (rank.me == 1) std::this_thread::sleep_for(2ms);
        replay();
        rank.comm.synchronize(rank.stream);
        program.check();
        EXPECT_EQ(rank.read(mark).front(), round);
      }
    }
  });
}

TEST_P(WithPeers, DoesNotTakeAPacketFromALapAgo) {
  on_ranks([](Rank& rank) {
    constexpr std::uint64_t lap = kernel::PacketFlag::lap;
    const auto array = rank.ordinary<int>(300);
    const auto push = [&](std::size_t count, int value, bool late = false) {
      rank.fill(array, value);
      const Work call = rank.prepare([&] {
        all_reduce(rank.comm, array.first(count), array.first(count), rank.stream, {.algorithm = Algorithm::push});
      });
      if (late) std::this_thread::sleep_for(20ms);
      rank.run_alone(call);
      EXPECT_THAT(rank.read(array.first(count)), testing::Each(value * rank.size));
    };
    for (const std::uint64_t step : {(2 * lap) + 100, (4 * lap) + 201}) {
      rank.skip_to(step);
      push(array.size(), 1);
      rank.skip_to(round_up(step, lap / 2) - 2);  // the small calls of a whole lap, cut short
      for (int i = 0; i < 6; ++i) push(1, i);
      rank.skip_to(step + lap);
      push(array.size(), 2, rank.me == 1);
      push(1, 3);
    }
  });
}

TEST_P(FewAnywhere, RunsCollectivesOnSeveralStreamsInTheOrderOfIssue) {
  on_ranks([](Rank& rank) {
    Program program(rank, rank.comm, rounds(300), 3);
    const std::array streams{rank.processor.new_stream(), rank.stream};
    program.load(0);
    int call = 0;
    program.enqueue([&] {
      if (call % 16 == 0) dawdle(rank, call / 16);
      return streams.at(static_cast<std::size_t>(++call / (1 + (rank.me % 2)) % 2));
    });
    rank.comm.synchronize();
    program.check();
  });
}

TEST_P(FewAnywhere, RunsTwoCommunicatorsAtOnce) {
  on_ranks([](Rank& rank) {
    Communicator twin = rank.comm.split(0, -rank.me).value();  // NOLINT(bugprone-unchecked-optional-access)
    Program first(rank, rank.comm, 12, 4);
    Program second(rank, twin, 12, 5);
    const std::array streams{rank.processor.new_stream(), rank.processor.new_stream()};
    first.load(1);
    second.load(2);
    // Neighbours start on different communicators, so neither can finish unless both are under way.
    for (const int turn : {rank.me % 2, 1 - (rank.me % 2)}) {
      (turn == 0 ? first : second).enqueue([&] { return streams.at(static_cast<std::size_t>(turn)); });
    }
    rank.comm.synchronize();
    twin.synchronize();
    first.check();
    second.check();
  });
}

TEST_P(FewPeers, StartsOnNewStreamsOnAllRanksAtOnce) {
  on_ranks([](Rank& rank) {
    Program program(rank, rank.comm, 12, 6);
    for (int round = 0; round < 20; ++round) {
      const StreamRef stream = rank.processor.new_stream();
      program.load(round);
      rank.meet();
      program.enqueue([&] { return stream; });
      rank.comm.synchronize();
      program.check();
    }
  });
}

// On a GPU each of the executor's writes takes a new stream, as those of a set-up call do.
TEST_P(FewPeers, GoesOnAfterMoreStreamsThanThereAreWorkQueues) {
  on_ranks([](Rank& rank) {
    Program program(rank, rank.comm, 12, 6);
    exec::Executor& executor = detail::context_of(rank.comm).executor();
    const auto scratch = rank.ordinary<int>(1);
    for (int round = 0; round < 20; ++round) {
      program.load(round);
      for (int i = 0; i < 32 / ranks_here(); ++i) {
        executor.clear(scratch.data(), sizeof(int));
        executor.write(scratch.data(), &i, sizeof(int));
      }
      rank.meet();
      program.enqueue([&] { return rank.stream; });
      rank.comm.synchronize();
      program.check();
    }
  });
}

TEST_P(Conformance, ReturnsWhileTheStreamIsHeld) {
  on_ranks([](Rank& rank) {
    const StreamRef held = rank.processor.new_stream();
    const auto array = rank.comm.allocate<int>(1000);
    const auto copy = rank.ordinary<int>(1000);
    rank.fill(array, 1);
    wait_signal(rank.comm, rank.me, 9, held);
    all_reduce(rank.comm, array, array, held);
    barrier(rank.comm, held);
    get(rank.comm, copy, array, rank.next, held);
    rank.meet();
    EXPECT_THAT(rank.read(array), testing::Each(1));
    rank.meet();
    signal(rank.comm, rank.me, 9, rank.stream);
    rank.comm.synchronize(held);
    EXPECT_THAT(rank.read(copy), testing::Each(rank.size));
  });
}

}  // namespace
}  // namespace peerheap::test
