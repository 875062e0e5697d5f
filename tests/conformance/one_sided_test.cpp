#include <numeric>
#include <thread>

#include "conformance/harness.hpp"

namespace peerheap::test {
namespace {

Bytes bytes_of(int rank, std::size_t count) {
  return support::random_values(DataType::byte, count, (count * rank_limit) + static_cast<std::size_t>(rank));
}

TEST_P(Conformance, PutsAndGetsAnyBytesAtAnyOffset) {
  on_ranks([](Rank& rank) {
    Arena symmetric(rank, 300 * kib, true);
    Arena ordinary(rank, 300 * kib, false);
    for (const std::size_t count : std::array<std::size_t, 5>{0, 1, 17, 4099, rank.size > 8 ? 9001U : 200'003U}) {
      for (const auto& [there, here] :
           std::array<std::pair<std::size_t, std::size_t>, 5>{{{0, 0}, {3, 3}, {4, 8}, {2, 0}, {1, 6}}}) {
        SCOPED_TRACE(text(count, " bytes at offsets ", there, " and ", here));
        const std::span remote(symmetric.place(Bytes(count), there), count);
        const std::span local(ordinary.place(bytes_of(rank.me, count), here), count);
        rank.run([&] {
          barrier(rank.comm, rank.stream);
          put(rank.comm, remote, local, rank.next, rank.stream);
          barrier(rank.comm, rank.stream);
          get(rank.comm, local, remote, rank.previous, rank.stream);
          barrier(rank.comm, rank.stream);
        });
        EXPECT_EQ(symmetric.take(), bytes_of(rank.previous, count));
        EXPECT_EQ(ordinary.take(), bytes_of((rank.previous + rank.size - 1) % rank.size, count));
      }
    }
  });
}

TEST_P(Conformance, CopiesEveryBitPattern) {
  on_ranks([](Rank& rank) {
    std::vector<std::uint16_t> patterns(1 << 16);
    std::iota(patterns.begin(), patterns.end(), 0);
    const auto source = rank.ordinary<Float16>(patterns.size());
    const auto destination = rank.comm.allocate<Float16>(patterns.size());
    rank.processor.write(source.data(), patterns);
    rank.run([&] {
      put_signal(rank.comm, destination, source, rank.next, 0, rank.stream);
      wait_signal(rank.comm, rank.previous, 0, rank.stream);
    });
    EXPECT_EQ(rank.processor.read(reinterpret_cast<std::uint16_t*>(destination.data()), patterns.size()), patterns);
  });
}

TEST_P(WithPeers, DeliversTheDataBeforeItsSignal) {
  on_ranks([](Rank& rank) {
    const std::vector<std::size_t> counts{1, 33, 5000, rank.size > 8 ? 7U : 70'000U};
    const std::size_t total = std::reduce(counts.begin(), counts.end());
    const auto source = rank.ordinary<int>(total);
    const auto seen = rank.ordinary<int>(total);
    const auto slot = rank.comm.allocate<int>(total);
    const Work exchange = rank.prepare([&] {
      for (std::size_t at = 0; const std::size_t count : counts) {
        put_signal(rank.comm, slot.slice(0, count), source.subspan(at, count), rank.next, 1, rank.stream);
        wait_signal(rank.comm, rank.previous, 1, rank.stream);
        get(rank.comm, seen.subspan(at, count), slot.slice(0, count), rank.me, rank.stream);
        signal(rank.comm, rank.previous, 2, rank.stream);  // the slot is free again
        wait_signal(rank.comm, rank.next, 2, rank.stream);
        at += count;
      }
    });
    std::vector<int> values(total);
    for (int round = 0; round < rounds(50); ++round) {
      std::iota(values.begin(), values.end(), (round * 100) + rank.me);
      rank.processor.write(source.data(), values);
      exchange();
      rank.comm.synchronize(rank.stream);
      std::iota(values.begin(), values.end(), (round * 100) + rank.previous);
      ASSERT_TRUE(rank.read(seen) == values) << "in round " << round;
    }
  });
}

TEST_P(WithPeers, LetsASenderRunAhead) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t ahead = 20;
    const auto slots = rank.comm.allocate<int>(ahead);
    const auto mine = rank.ordinary<int>(1);
    rank.fill(mine, rank.me + 1);
    rank.run([&] {
      for (std::size_t i = 0; i < ahead; ++i)
        put_signal(rank.comm, slots.slice(i, 1), mine, rank.next, channel_limit - 1, rank.stream);
    });
    rank.run([&] {
      for (std::size_t i = 0; i < ahead; ++i) wait_signal(rank.comm, rank.previous, channel_limit - 1, rank.stream);
    });
    EXPECT_THAT(rank.read(slots), testing::Each(rank.previous + 1));
  });
}

TEST_P(ThreeRanks, KeepsSignalsApartBySenderChannelAndCommunicator) {
  options.timeout = 1s;
  on_ranks([](Rank& rank) {
    auto other = rank.comm.split(0, rank.me);
    ASSERT_TRUE(other);
    rank.run([&] {
      if (rank.me != 2) signal(rank.comm, 2, 3, rank.stream);  // rank 2 takes both of these
      if (rank.me == 0)
        signal(rank.comm, 2, 3, rank.stream);  // but none of these may stand in for a second of rank 1's
      if (rank.me == 1) signal(rank.comm, 2, 4, rank.stream);
      if (rank.me == 1) signal(*other, 2, 3, rank.stream);
      if (rank.me == 1) signal(rank.comm, 0, 3, rank.stream);
    });
    rank.meet();
    if (rank.me == 2) {
      rank.run_alone([&] {
        wait_signal(rank.comm, 0, 3, rank.stream);
        wait_signal(rank.comm, 1, 3, rank.stream);
      });
      const auto error =
          expect_error<Timeout>([&] { rank.run_alone([&] { wait_signal(rank.comm, 1, 3, rank.stream); }); },
                                {"waiting for rank 1 in wait_signal(channel 3), number 2"});
      EXPECT_EQ(error.sequence(), 2);
    }
    rank.meet();
  });
}

TEST_P(ThreeRanks, KeepsTheSignalsOfOverlappingGroupsApart) {
  options.timeout = 1s;
  on_ranks([](Rank& rank) {
    // Ranks 0 and 1 are each rank 0 of a group with rank 2.
    auto first = rank.comm.split(rank.me != 1 ? std::optional(0) : std::nullopt);
    auto second = rank.comm.split(rank.me != 0 ? std::optional(0) : std::nullopt);
    if (first && rank.me == 0) signal(*first, 1, 0, rank.stream);
    if (first && second) {
      wait_signal(*first, 0, 0, rank.stream);
      first->synchronize(rank.stream);
      expect_error<Timeout>([&] {
        wait_signal(*second, 0, 0, rank.stream);
        second->synchronize(rank.stream);
      });
    }
    rank.meet();
    if (second && !first)
      expect_error<Timeout>([&] {
        barrier(*second, rank.stream);
        second->synchronize();
      });
  });
}

TEST_P(WithPeers, HoldsABarrierForTheLastRank) {
  on_ranks([](Rank& rank) {
    const auto mark = rank.comm.allocate<int>(1);
    const auto seen = rank.ordinary<int>(1);
    const int last = rank.size - 1;
    rank.fill(mark, 0);
    const Work look = rank.prepare([&] {
      barrier(rank.comm, rank.stream);
      get(rank.comm, seen, mark, last, rank.stream);
    });
    rank.meet();
    if (rank.me == last) {
      std::this_thread::sleep_for(20ms);
      rank.fill(mark, 7);
    }
    look();
    rank.comm.synchronize(rank.stream);
    EXPECT_EQ(rank.read(seen).front(), 7);
  });
}

}  // namespace
}  // namespace peerheap::test
