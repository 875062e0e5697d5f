// Splitting, shrinking and closing.
#include <thread>

#include "conformance/harness.hpp"

namespace peerheap::test {
namespace {

int sum_over(Rank& rank, Communicator& comm, int value) {
  const auto buffer = comm.allocate<int>(1);
  rank.fill(buffer, value);
  all_reduce(comm, buffer, buffer, rank.stream);
  comm.synchronize(rank.stream);
  return rank.read(buffer).front();
}

TEST_P(Anywhere, SplitsByColourAndOrdersByKey) {
  on_ranks([](Rank& rank) {
    const auto color_of = [](int peer) { return peer == 2 ? std::nullopt : std::optional(-(peer % 2)); };
    std::optional<Communicator> part = rank.comm.split(color_of(rank.me), -rank.me);
    ASSERT_EQ(part.has_value(), rank.me != 2);
    if (part) {
      std::vector<int> members;
      for (int peer = rank.size - 1; peer >= 0; --peer) {
        if (color_of(peer) == color_of(rank.me)) members.push_back(peer);
      }
      ASSERT_EQ(part->size(), members.size());
      EXPECT_EQ(members[static_cast<std::size_t>(part->rank())], rank.me);
      EXPECT_EQ(sum_over(rank, *part, part->rank() == 0 ? rank.me : 0), members.front());
    }
    EXPECT_EQ(sum_over(rank, rank.comm, 1), rank.size);
    rank.comm.close();
    EXPECT_TRUE(!part || sum_over(rank, *part, 1) == part->size()) << "a part outlives the whole";
  });
}

TEST_P(ThreeRanks, KeepsAFailureInsideItsCommunicator) {
  on_ranks([](Rank& rank) {
    std::optional<Communicator> pair = rank.comm.split(rank.me == 0 ? 0 : 1);
    ASSERT_TRUE(pair);
    if (rank.me == 1) pair->close();
    if (rank.me == 2) {
      EXPECT_EQ(expect_error<PeerLost>([&] { (void)pair->allocate<int>(1); }, {"rank 0 left", "allocate"}).rank(), 0);
    }
    EXPECT_EQ(sum_over(rank, rank.comm, 1), 3);
  });
}

TEST_P(WithPeers, ShrinksAroundRankZero) {
  on_ranks([](Rank& rank) {
    if (rank.me == 0) return;
    expect_error<PeerLost>([&] { rank.run_alone([&] { barrier(rank.comm, rank.stream); }); }, {"rank 0 left"});
    Communicator survivors = rank.comm.shrink();
    EXPECT_EQ(survivors.rank(), rank.me - 1);
    EXPECT_EQ(sum_over(rank, survivors, 1), rank.size - 1);
  });
}

TEST_P(ThreeRanks, DropsARankThatIsLateForShrink) {
  on_ranks([](Rank& rank) {
    if (rank.me == 1) {
      rank.meet();
      EXPECT_EQ(expect_error<Timeout>([&] { (void)rank.comm.shrink(300ms); }, {"rank 1 came too late"}).rank(), 1);
      expect_error<InvalidArgument>([&] { (void)rank.comm.shrink(300ms); }, {"rank 1 has left"});
    } else {
      Communicator survivors = rank.comm.shrink(300ms);
      EXPECT_EQ(sum_over(rank, survivors, rank.me + 1), 4);
      rank.meet();
    }
  });
}

TEST_P(ThreeRanks, TimesOutOnARankThatDoesNotAllocate) {
  options.timeout = 1s;
  on_ranks([](Rank& rank) {
    if (rank.me != 2)
      expect_error<Timeout>([&] { (void)rank.comm.allocate<int>(1); }, {"waiting for rank 2 in allocate"});
    rank.meet();
    expect_error<Timeout>([&] { rank.run_alone([&] { barrier(rank.comm, rank.stream); }); },
                          {"waiting for rank 2 in allocate"});
  });
}

TEST_P(FewAnywhere, FinishesQueuedWorkAfterItsDestructor) {
  on_ranks([](Rank& rank) {
    const StreamRef stream = rank.processor.new_stream();
    const auto array = rank.ordinary<int>(100);
    rank.fill(array, 1);
    std::optional<Communicator> doomed = rank.comm.split(0);
    ASSERT_TRUE(doomed);
    if (rank.me == 1) rank.meet();  // passes only once the others' destructors have returned
    all_reduce(*doomed, array, array, stream);
    doomed.reset();
    if (rank.me != 1) rank.meet();
    rank.comm.synchronize(stream);
    EXPECT_THAT(rank.read(array), testing::Each(rank.size));
  });
}

TEST_P(ThreeRanks, RefusesBadArgumentsAndWritesNothing) {
  on_ranks([](Rank& rank) {
    Communicator& comm = rank.comm;
    const StreamRef stream = rank.stream;
    const auto buffer = comm.allocate<int>(100);
    const auto local = rank.ordinary<int>(200);
    int* released = comm.allocate<int>(100).data();
    rank.fill(buffer, 1);
    rank.fill(local, 2);
    const auto refuses = [](const Work& call, const std::string& phrase) {
      expect_error<InvalidArgument>(call, {phrase});
    };
    const std::span<int> hundred = local.first(100);

    for (const int peer : {-1, 3}) {
      const std::string phrase = text("peer ", peer, " is out of range for 3 ranks");
      refuses([&] { put(comm, buffer, hundred, peer, stream); }, phrase);
      refuses([&] { get(comm, hundred, buffer, peer, stream); }, phrase);
      refuses([&] { signal(comm, peer, 0, stream); }, phrase);
      refuses([&] { wait_signal(comm, peer, 0, stream); }, phrase);
      refuses([&] { (void)buffer.peer(peer); }, phrase);
    }
    for (const int channel : {-1, channel_limit}) {
      refuses([&] { put_signal(comm, buffer, hundred, 0, channel, stream); }, "channels run from 0 to 255");
      refuses([&] { wait_signal(comm, 0, channel, stream); }, "channels run from 0 to 255");
    }
    refuses([&] { (void)buffer.slice(99, 2); }, "do not fit");
    refuses([&] { (void)buffer.slice(1, SIZE_MAX); }, "do not fit");
    refuses([&] { put(comm, {buffer.data() + 1, 100}, hundred, 0, stream); }, "dst covers bytes 4 to 404");
    refuses([&] { put(comm, hundred, buffer, 0, stream); }, "dst must lie in");
    refuses([&] { put(comm, {buffer.peer(rank.next), 100}, hundred, 0, stream); }, "dst must lie in");
    refuses([&] { get(comm, buffer, hundred, 0, stream); }, "src must lie in");
    refuses([&] { get(comm, hundred, {released, 100}, 0, stream); }, "released");
    refuses([&] { put(comm, buffer, local, 0, stream); }, "dst has 100 elements of int32, and src has 200");
    refuses([&] { put(comm, buffer.slice(0, 50), buffer.slice(1, 50), rank.me, stream); }, "overlap");

    refuses([&] { all_reduce(comm, local.first(100), local.subspan(1, 100), stream); }, "overlap");
    refuses([&] { all_reduce(comm, buffer, {local.data(), 100, DataType::float32}, stream); }, "100 of float32");
    refuses([&] { all_reduce(comm, {local.data(), 8, DataType::byte}, {local.data(), 8, DataType::byte}, stream); },
            "input must be");
    refuses([&] { all_reduce(comm, {static_cast<int*>(nullptr), 100}, buffer, stream); }, "input is a null pointer");
    refuses([&] { all_reduce(comm, {local.data(), (SIZE_MAX / 4) + 2}, {local.data(), (SIZE_MAX / 4) + 2}, stream); },
            "over the limit");
    refuses([&] { all_reduce(comm, buffer, buffer, stream, {.max_blocks = -1}); }, "max_blocks");
    refuses([&] { all_reduce(comm, buffer, buffer, stream, {.op = static_cast<ReduceOp>(9)}); },
            "op is not");  // NOLINT(*EnumCast*)

    CpuStream cpu_stream;
    const StreamRef wrong_kind =
        comm.gpu() ? StreamRef(cpu_stream) : StreamRef(reinterpret_cast<CUstream_st*>(&cpu_stream));
    refuses([&] { barrier(comm, wrong_kind); }, "was given a C");

    rank.run([&] { barrier(comm, stream); });
    EXPECT_THAT(rank.read(buffer), testing::Each(1));
    EXPECT_THAT(rank.read(local), testing::Each(2));
    comm.close();
    comm.close();
    refuses([&] { barrier(comm, stream); }, "closed");
    refuses([&] { comm.synchronize(); }, "closed");
    EXPECT_EQ(comm.size(), 3);
  });
}

}  // namespace
}  // namespace peerheap::test
