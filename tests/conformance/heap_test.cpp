#include <algorithm>

#include "conformance/harness.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

std::size_t reserved(const Rank& rank) { return detail::context_of(rank.comm).heap().reserved(); }

/// Each rank puts a mark of its own into the next rank's copy of each buffer.
void expect_symmetric(Rank& rank, const std::vector<Buffer<int>>& buffers) {
  const auto marks = rank.ordinary<int>(buffers.size());
  std::vector<int> values(buffers.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = (static_cast<int>(i) * 100) + rank.me;
  rank.processor.write(marks.data(), values);
  const auto last = [&](std::size_t i) { return buffers[i].slice(buffers[i].size() - 1, 1); };
  rank.run([&] {
    barrier(rank.comm, rank.stream);
    for (std::size_t i = 0; i < buffers.size(); ++i)
      put(rank.comm, last(i), marks.subspan(i, 1), rank.next, rank.stream);
    barrier(rank.comm, rank.stream);
  });
  for (std::size_t i = 0; i < buffers.size(); ++i)
    EXPECT_EQ(rank.read(last(i)).front(), values[i] - rank.me + rank.previous);
}

TEST_P(Conformance, GrowsWithoutMovingWhatItHolds) {
  on_ranks([](Rank& rank) {
    std::vector<Buffer<int>> buffers;
    buffers.push_back(rank.comm.allocate<int>(1000));
    rank.fill(buffers.front(), 42);
    const std::size_t before = reserved(rank);
    for (const std::size_t count : {std::size_t{1}, 600 * kib, std::size_t{77}})
      buffers.push_back(rank.comm.allocate<int>(count));
    EXPECT_GT(reserved(rank), before);
    EXPECT_THAT(rank.read(buffers.front()), testing::Each(42));
    for (const auto& buffer : buffers) EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 256, 0);
    expect_symmetric(rank, buffers);
  });
}

TEST_P(Conformance, GivesEveryPeersAddressAndATableOfThem) {
  on_ranks([](Rank& rank) {
    const auto padding = rank.comm.allocate<char>(0);
    const auto buffer = rank.comm.allocate<int>(3);
    rank.fill(buffer, rank.me);
    rank.meet();
    const auto table = rank.processor.read(buffer.peer_table(), static_cast<std::size_t>(rank.size));
    EXPECT_EQ(buffer.peer(rank.me) == buffer.data(), GetParam().memory != Memory::nccl);
    for (int peer = 0; peer < rank.size; ++peer) {
      EXPECT_EQ(table[static_cast<std::size_t>(peer)], buffer.peer(peer));
      EXPECT_THAT(rank.processor.read(buffer.peer(peer), 3), testing::Each(peer));
    }
  });
}

TEST_P(WithPeers, StaysSymmetricWhenRanksReleaseInDifferentOrders) {
  on_ranks([](Rank& rank) {
    std::vector<Buffer<int>> old(3);
    std::vector<Buffer<int>> fresh;
    for (auto& buffer : old) buffer = rank.comm.allocate<int>(1000);
    const std::array addresses{old[0].data(), old[1].data(), old[2].data()};
    for (int turn = 0; turn < 3; ++turn) {
      old[static_cast<std::size_t>((turn + rank.me) % 3)] = {};
      fresh.push_back(rank.comm.allocate<int>(1000));
      EXPECT_TRUE(turn > 0 || std::ranges::count(addresses, fresh.back().data()) == 0) << "reused while a rank held it";
    }
    expect_symmetric(rank, fresh);
  });
}

TEST_P(Anywhere, ReusesAndReturnsMemory) {
  on_ranks([](Rank& rank) {
    const std::size_t large = rank.size > 8 ? mib : 5 * mib;
    const auto kept = rank.comm.allocate<std::byte>(1);
    const std::size_t at_first = reserved(rank);
    for (int round = 0; round < (rank.size > 8 ? 6 : 20); ++round) (void)rank.comm.allocate<std::byte>(large);
    EXPECT_LE(reserved(rank), at_first + (4 * large));
    for (int round = 0; round < 20 && reserved(rank) != at_first; ++round) (void)rank.comm.allocate<std::byte>(1);
    EXPECT_EQ(reserved(rank), at_first);
  });
}

TEST_P(WithPeers, DoesNotReuseABufferThatQueuedWorkStillUses) {
  on_ranks([](Rank& rank) {
    const StreamRef held = rank.processor.new_stream();
    const auto seen = rank.ordinary<int>(500);
    auto buffer = rank.comm.allocate<int>(500);
    rank.fill(buffer, 1);
    rank.meet();
    if (rank.me == 0) {
      wait_signal(rank.comm, 0, 0, held);
      get(rank.comm, seen, buffer, 1, held);
    }
    const int* address = buffer.data();
    buffer = {};
    const auto second = rank.comm.allocate<int>(500);
    EXPECT_NE(second.data(), address);
    rank.fill(second, 2);
    rank.meet();
    if (rank.me == 0) {
      signal(rank.comm, 0, 0, rank.stream);
      rank.comm.synchronize(held);
      EXPECT_THAT(rank.read(seen), testing::Each(1));
    }
    rank.meet();
    EXPECT_EQ(rank.comm.allocate<int>(500).data(), address);
  });
}

TEST_P(WithPeers, FailsAnAllocationOnAllRanksAndGoesOn) {
  on_ranks([](Rank& rank) {
    std::vector<Buffer<int>> buffers;
    buffers.push_back(rank.comm.allocate<int>(10));
    expect_error<OutOfMemory>([&] { (void)rank.comm.allocate<std::byte>(byte_limit - (4 * mib)); },
                              {"allocate failed on rank 0"});
    expect_error<Mismatch>([&] { (void)rank.comm.allocate<int>(rank.me == 1 ? 11 : 10); },
                           {"10 elements", "11 elements"});
    const auto error = expect_error<InvalidArgument>(
        [&] { (void)rank.comm.allocate<int>(rank.me == 1 ? (SIZE_MAX / 4) + 2 : 1); }, {"over the limit"});
    EXPECT_EQ(error.rank(), 1);
    expect_error<Mismatch>([&] { rank.me == 0 ? (void)rank.comm.split(0) : (void)rank.comm.allocate<int>(1); },
                           {"split", "allocate"});
    buffers.push_back(rank.comm.allocate<int>(10));
    expect_symmetric(rank, buffers);
  });
}

TEST_P(WithPeers, LetsABufferOutliveItsCommunicator) {
  on_ranks([](Rank& rank) {
    const auto buffer = rank.comm.allocate<int>(100);
    rank.fill(buffer, rank.me);
    rank.comm.close();
    rank.meet();
    EXPECT_THAT(rank.processor.read(buffer.peer(rank.next), 100), testing::Each(rank.next));
  });
}

}  // namespace
}  // namespace peerheap::test
