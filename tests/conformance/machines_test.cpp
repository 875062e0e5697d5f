// What is particular to ranks on several machines. The tests of `Anywhere` check the results.
#include <bit>
#include <thread>

#include "conformance/find_in_nccl.hpp"
#include "conformance/harness.hpp"
#include "ops/all_reduce/all_reduce.hpp"
#include "ops/all_reduce/plan.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

TEST_P(Machines, KnowWhichRanksShareOne) {
  on_ranks([](Rank& rank) {
    const std::string& letters = GetParam().machines;
    EXPECT_EQ(rank.comm.machines(), std::ranges::max(letters) - 'a' + 1);
    for (int peer = 0; peer < rank.size; ++peer)
      EXPECT_EQ(rank.comm.machine_of(peer), letters[static_cast<std::size_t>(peer)] - 'a');
    expect_error<InvalidArgument>([&] { (void)rank.comm.machine_of(rank.size); }, {"out of range"});
  });
}

TEST_P(Machines, ReachMemoryOnlyOnTheirOwn) {
  on_ranks([](Rank& rank) {
    const int far = far_from(rank, rank.me);
    const auto marks = rank.comm.allocate<int>(static_cast<std::size_t>(rank.size));
    const auto own = rank.ordinary<int>(1);
    rank.fill(marks, -1);
    rank.fill(own, rank.me);
    const std::string phrase = text("rank ", far, " is on another machine");
    const auto slot = marks.slice(static_cast<std::size_t>(rank.me), 1);
    expect_error<InvalidArgument>([&] { (void)marks.peer(far); }, {phrase});
    expect_error<InvalidArgument>([&] { put(rank.comm, slot, own, far, rank.stream); }, {phrase});
    expect_error<InvalidArgument>([&] { get(rank.comm, own, slot, far, rank.stream); }, {phrase});
    expect_error<InvalidArgument>([&] { wait_signal(rank.comm, far, 0, rank.stream); }, {phrase});
    expect_error<InvalidArgument>([&] { (void)marks.device_view(); }, {"span machines"});
    expect_error<InvalidArgument>([&] { (void)marks.peer_table(); }, {"span machines"});
    expect_error<InvalidArgument>([&] { (void)rank.comm.device_view(); }, {"span machines"});
    expect_error<InvalidArgument>([&] { recv(rank.comm, own, far, 0, rank.stream, {.up_to = true}); },
                                  {"another machine"});
    const auto splits = rank.ordinary<std::int64_t>(static_cast<std::size_t>(rank.size));
    expect_error<InvalidArgument>([&] { all_to_all(rank.comm, own, slot, rank.stream, {.splits = Splits{splits}}); },
                                  {"span machines"});

    rank.meet();
    std::vector<int> expected(marks.size(), -1);
    for (int peer = 0; peer < rank.size; ++peer) {
      if (rank.comm.machine_of(peer) != rank.comm.machine_of(rank.me)) continue;
      put_signal(rank.comm, slot, own, peer, 3, rank.stream);
      expected[static_cast<std::size_t>(peer)] = peer;
    }
    for (const int peer : expected) {
      if (peer >= 0) wait_signal(rank.comm, peer, 3, rank.stream);
    }
    rank.comm.synchronize(rank.stream);
    EXPECT_EQ(rank.read(marks), expected);
    rank.meet();
    for (const int peer : expected)
      EXPECT_TRUE(peer < 0 || rank.processor.read(marks.peer(peer), marks.size()) == expected);
    rank.meet();
  });
}

TEST_P(Machines, SplitIntoOneAndAcross) {
  on_ranks([](Rank& rank) {
    const auto sum_on = [&](Communicator& comm) {
      const auto x = rank.ordinary<int>(1);
      rank.fill(x, 1 << rank.me);
      all_reduce(comm, x, x, rank.stream);
      comm.synchronize(rank.stream);
      return rank.read(x)[0];
    };
    int neighbours = 0;
    for (int peer = 0; peer < rank.size; ++peer)
      neighbours |= rank.comm.machine_of(peer) == rank.comm.machine_of(rank.me) ? 1 << peer : 0;
    Communicator here = rank.comm.split(rank.comm.machine_of(rank.me)).value();
    EXPECT_EQ(here.machines(), 1);
    EXPECT_EQ(here.device_view().size(), std::popcount(static_cast<unsigned>(neighbours)));
    EXPECT_EQ(sum_on(here), neighbours);

    const bool member = rank.me == 0 || rank.me == far_from(rank, 0);
    auto pair = rank.comm.split(member ? std::optional(-7) : std::nullopt, -rank.me);
    ASSERT_EQ(pair.has_value(), member);
    if (!pair) return;
    EXPECT_EQ(std::pair(pair->machines(), pair->rank()), std::pair(2, rank.me == 0 ? 1 : 0));
    EXPECT_EQ(sum_on(*pair), 1 | (1 << far_from(rank, 0)));
  });
}

TEST_P(Machines, ShrinkToAllWhoCallItButOnlyOnce) {
  on_ranks([](Rank& rank) {
    Communicator same = rank.comm.shrink();
    EXPECT_EQ(std::tuple(same.rank(), same.size(), same.machines()),
              std::tuple(rank.me, rank.size, rank.comm.machines()));
    expect_error<InvalidArgument>([&] { (void)rank.comm.shrink(); }, {"only once"});
    const auto x = rank.ordinary<int>(1);
    rank.fill(x, 1);
    all_reduce(same, x, x, rank.stream);
    same.synchronize(rank.stream);
    EXPECT_EQ(rank.read(x)[0], rank.size);
  });
  if (GetParam().on_gpu || ranks_here() == 1) return;
  EXPECT_TRUE(os::poll_for(10s, [] { return find_in_nccl<int()>("fakeNcclIds")() == 0; })) << "a listener is left";
}

TEST_P(Machines, FailAnAllocationOnAllAndGoOn) {
  on_ranks([](Rank& rank) {
    const bool first = rank.comm.machine_of(rank.me) == 0;
    expect_error<Mismatch>([&] { (void)rank.comm.allocate<int>(first ? 10 : 11); }, {"10 elements", "11 elements"});
    expect_error<Mismatch>([&] { first ? (void)rank.comm.allocate<int>(1) : (void)rank.comm.split(0); },
                           {"allocate", "split"});
    const auto refusal = expect_error<InvalidArgument>(
        [&] { (void)rank.comm.allocate<int>(rank.me == rank.size - 1 ? byte_limit : 1); }, {"over the limit"});
    EXPECT_EQ(refusal.rank(), rank.size - 1);
    const auto x = rank.comm.allocate<int>(1000);
    rank.fill(x, 1);
    rank.run([&] { all_reduce(rank.comm, x, x, rank.stream); });
    EXPECT_THAT(rank.read(x), testing::Each(rank.size));
  });
}

TEST_P(Machines, SendEachByteAcrossOnce) {
  on_ranks([](Rank& rank) {
    const auto x = rank.ordinary<float>(static_cast<std::size_t>(rank.size) * 256 * kib);
    const auto sent = rank.ordinary<std::int64_t>(1);
    rank.fill(sent, static_cast<std::int64_t>(plan_all_reduce(rank.comm, x, x).bytes_sent));
    rank.run([&] { all_reduce(rank.comm, sent, sent, rank.stream); });
    // Each machine but the owner's gives its part of a byte, and gets the result.
    const auto needed = 2 * static_cast<std::size_t>(rank.comm.machines() - 1) * x.size_bytes();
    EXPECT_EQ(rank.read(sent)[0], needed);
    if (GetParam().on_gpu || ranks_here() == 1) return;

    const auto counted = find_in_nccl<std::size_t()>("fakeNcclBytesSent");
    rank.fill(x, 1.0F);
    rank.meet();
    const std::size_t before = counted();
    rank.meet();
    rank.run([&] { all_reduce(rank.comm, x, x, rank.stream); });
    rank.meet();
    const std::size_t roll_call = detail::context_of(rank.comm).cluster()->roll_call().room() *
                                  static_cast<std::size_t>(rank.size * (rank.comm.machines() - 1));
    EXPECT_THAT(counted() - before - roll_call,
                testing::AllOf(testing::Ge(needed), testing::Lt(needed + (needed / 500))));
  });
}

TEST_P(Machines, SendASmallSumToEveryRankAndGetTheBitsOfALargeOne) {
  on_ranks([](Rank& rank) {
    const std::size_t most = 256 * kib / static_cast<std::size_t>(rank.size) / sizeof(float);
    std::vector<float> values(most + 1);
    for (int i = 0; float& value : values) value = 1.0F / static_cast<float>(++i + (7 * rank.me));
    const auto x = rank.ordinary<float>(values.size());
    const auto [small, large] = std::array{rank.ordinary<float>(most), rank.ordinary<float>(most + 1)};
    const auto tiny = rank.ordinary<float>(333);  // which may go with the roll call
    rank.processor.write(x.data(), values);
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::average}) {
      rank.run([&, small = small, large = large] {
        all_reduce(rank.comm, x.first(most), small, rank.stream, {.op = op});
        all_reduce(rank.comm, x, large, rank.stream, {.op = op});
        all_reduce(rank.comm, x.first(tiny.size()), tiny, rank.stream, {.op = op});
      });
      EXPECT_TRUE(rank.read(tiny) == rank.read(large.first(tiny.size())));
      EXPECT_TRUE(rank.read(small) == rank.read(large.first(most)));
    }

    const auto sent = rank.ordinary<std::int64_t>(1);
    rank.fill(sent, static_cast<std::int64_t>(plan_all_reduce(rank.comm, small, small).bytes_sent));
    rank.run([&] { all_reduce(rank.comm, sent, sent, rank.stream); });
    // Where machines are equal in size, each rail has a share.
    const bool by_rails = detail::context_of(rank.comm).rank_map().has_equal_machines();
    const int copies = (by_rails ? rank.comm.machines() : rank.size) * (rank.comm.machines() - 1);
    EXPECT_EQ(rank.read(sent)[0], static_cast<std::size_t>(copies) * small.size_bytes());
  });
}

TEST_P(Machines, CrossOnceWithASumThatFillsTheRollCall) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t most = 16 * kib / 2;
    const bool has_room = detail::context_of(rank.comm).rank_map().has_equal_machines();
    for (const std::size_t count : {most, most + 1}) {
      const Sample sample = Sample::make(DataType::bfloat16, ReduceOp::sum, count, rank.comm, count);
      Arena arena(rank, sample.input.size(), false);
      const ArrayRef x(arena.place(sample.input), count, DataType::bfloat16);
      rank.run([&] { all_reduce(rank.comm, x, x, rank.stream); });
      EXPECT_TRUE(same_values(DataType::bfloat16, sample.expected, arena.take()));

      exec::Schedule schedule;
      ops::CollectiveCall call(Operation::all_reduce, rank.comm, rank.stream);
      call.recording = &schedule;
      ops::all_reduce(call, x, x, {});
      const auto crossings = std::ranges::count_if(
          schedule.entries(), [](const auto& entry) { return std::holds_alternative<exec::ExternalCall>(entry.task); });
      EXPECT_EQ(crossings, has_room && count == most ? 1 : 2);
    }
  });
}

TEST_P(Machines, ReduceOnePieceWhileAnotherCrossesTheNetwork) {
  options.workspace_bytes = mib;
  on_ranks([](Rank& rank) {
    const Sample sample = Sample::make(DataType::bfloat16, ReduceOp::average, 1'500'001, rank.comm, 5);
    Arena arena(rank, sample.input.size(), false);
    const ArrayRef x(arena.place(sample.input), sample.input.size() / 2, DataType::bfloat16);
    rank.run([&] { all_reduce(rank.comm, x, x, rank.stream, {.op = ReduceOp::average}); });
    EXPECT_TRUE(same_values(DataType::bfloat16, sample.expected, arena.take()));

    exec::Schedule schedule;
    ops::CollectiveCall call(Operation::all_reduce, rank.comm, rank.stream);
    call.recording = &schedule;
    ops::all_reduce(call, x, x, {});
    // What the stream does next after the first piece's local stage need not wait for its crossing.
    const auto& entries = schedule.entries();
    const auto is_own = [](const auto& entry) { return entry.stream_slot == exec::StreamSlot::own; };
    const auto crossing = std::ranges::find_if_not(entries, is_own);
    ASSERT_NE(crossing, entries.end());
    EXPECT_THAT(crossing->after, testing::SizeIs(1));
    EXPECT_THAT(std::find_if(crossing, entries.end(), is_own)->after, testing::IsEmpty());
  });
}

TEST_P(Machines, TellEveryRankOfOneThatDisagrees) {
  on_ranks([](Rank& rank) {
    expect_mismatch(rank,
                    [&](bool odd, std::byte* ordinary, std::byte* /*symmetric*/) {
                      const ArrayRef x(ordinary, odd ? 1025 : 1024, DataType::float32);
                      all_reduce(rank.comm, x, x, rank.stream);
                    },
                    {"1024 float32", "1025 float32"});
  });
}

TEST_P(Machines, TellEveryRankOfOneWhoseSumIsTooLargeForTheRollCall) {
  on_ranks([](Rank& rank) {
    expect_mismatch(
        rank,
        [&](bool odd, std::byte* ordinary, std::byte* /*symmetric*/) {
          const ArrayRef x(ordinary, odd ? 100'000 : 8, DataType::float32);
          all_reduce(rank.comm, x, x, rank.stream);
        },
        {"of 8 float32", "of 100000 float32"}, 400'000);
  });
}

TEST_P(Machines, TellEveryRankOfAMachineThatDisagrees) {
  on_ranks([](Rank& rank) {
    const auto x = rank.ordinary<float>(1000);
    rank.fill(x, 1.0F);
    const bool first = rank.comm.machine_of(rank.me) == 0;
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    bool queued = false;
    const Work call = rank.prepare([&] {
      first ? broadcast(rank.comm, x, rank.size - 1, stream) : all_reduce(rank.comm, x, x, stream);
      queued = true;
    });
    const auto error = expect_error<Mismatch>(
        [&] {
          call();
          rank.comm.synchronize(stream);
        },
        {"broadcast(1000 float32", "all_reduce(sum of 1000 float32"});
    EXPECT_EQ(error.sequence(), 1);
    // Two ranks can find it before a third has made its call, which is then refused and writes nothing.
    EXPECT_THAT(rank.read(x), testing::Conditional(queued, testing::Each(IsNan()), testing::Each(1.0F)));
    rank.meet();
  });
}

TEST_P(Machines, NameALateRankOnAnotherAndFillOutputsWithNan) {
  options.timeout = GetParam().on_gpu ? 3s : 1s;
  on_ranks([](Rank& rank) {
    const int late = rank.size - 1;
    const auto x = rank.ordinary<float>(1000);
    rank.fill(x, 1.0F);
    const Work call = rank.prepare([&] { all_reduce(rank.comm, x, x, rank.stream); });
    if (rank.me != late) {
      const auto error = expect_error<Error>([&] { rank.run_alone(call); }, {"all_reduce(sum of 1000 float32"});
      EXPECT_THAT(rank.read(x), testing::Each(IsNan()));
      // A rank that gave no ticket to the late one may hear first that another machine has failed.
      if (rank.comm.machine_of(rank.me) != rank.comm.machine_of(late) && rank.comm.machines() == 2) {
        expect_error<Timeout>([&] { rank.comm.synchronize(); }, {text("waiting for rank ", late)});
        EXPECT_EQ(error.sequence(), 1);
      }
    }
    rank.meet();
    if (rank.me == late) expect_error<Error>([&] { rank.run_alone(call); });
    rank.meet();
  });
}

TEST_P(Machines, NameALateRankOfTheirOwnThoughNcclFailsFirst) {
  if (GetParam().on_gpu) GTEST_SKIP() << "real NCCL cannot be told to fail";
  if (GetParam().machines != "abbb") GTEST_SKIP() << "one placement will do";
  const auto fail_all = find_in_nccl<void(bool)>("fakeNcclFailAll");
  options.timeout = 1s;
  on_ranks([&](Rank& rank) {
    if (rank.me == 1) {
      const StreamRef stream = rank.processor.new_stream();
      wait_signal(rank.comm, 2, 0, stream);
      std::this_thread::sleep_for(500ms);
      fail_all(true);
      expect_error<Timeout>([&] { rank.comm.synchronize(stream); }, {"waiting for rank 2"});
      fail_all(false);
    }
    rank.meet();
  });
}

TEST_P(Machines, ReportAFailureOfNcclThatNoKernelMeets) {
  if (GetParam().on_gpu) GTEST_SKIP() << "real NCCL cannot be told to fail";
  if (GetParam().machines != "ab" || ranks_here() == 1) GTEST_SKIP() << "two threads will do";
  const auto fail_all = find_in_nccl<void(bool)>("fakeNcclFailAll");
  std::atomic<int> reports = 0;
  options.on_error = [&](const Error&) { ++reports; };
  on_ranks([&](Rank& rank) {
    fail_all(true);
    const runtime::Cluster& cluster = *detail::context_of(rank.comm).cluster();
    EXPECT_TRUE(os::poll_for(10s, [&] { return cluster.verdict(rank.me, 1s).has_value(); }));
    rank.meet();
    fail_all(false);
    // The other rank closes.
    if (rank.me == 0) expect_error<PeerLost>([&] { rank.comm.synchronize(); }, {"has lost another machine"});
  });
  EXPECT_EQ(reports, 2);
}

TEST_P(Machines, DisownWhatAFailedMachineSends) {
  options.timeout = GetParam().on_gpu ? 3s : 1s;
  on_ranks([](Rank& rank) {
    // As if a kernel of rank 0 had given up, with the broadcast queued behind it.
    const auto x = rank.ordinary<int>(100);
    rank.fill(x, 1);
    if (rank.me == 0) {
      const detail::Context& context = detail::context_of(rank.comm);
      const device::detail::Word failed = 1;
      context.executor().write(&context.workspace().comm.counters->failed, &failed, sizeof(failed));
    }
    const auto call = [&] { rank.run([&] { broadcast(rank.comm, x, 0, rank.stream); }); };
    if (rank.me == far_from(rank, 0)) {
      EXPECT_EQ(expect_error<PeerLost>(call, {"which has failed"}).rank(), 0);
    } else {
      try {
        call();
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): how the others hear of it is not the point
      }
    }
    rank.meet();
  });
}

TEST_P(Machines, MindAMachineThatLeftOnlyWhenWaitingForIt) {
  on_ranks([](Rank& rank) {
    const bool leaves = rank.comm.machine_of(rank.me) == 1;
    rank.run([&] { barrier(rank.comm, rank.stream); });
    if (leaves) rank.comm.close();
    rank.meet();
    if (!leaves) rank.comm.synchronize();
    rank.meet();
    // Real NCCL may not notice, and then it is the deadline.
    if (!leaves) expect_error<Error>([&] { rank.run_alone([&] { barrier(rank.comm, rank.stream); }); }, {"barrier()"});
    rank.meet();
  });
}

}  // namespace
}  // namespace peerheap::test
