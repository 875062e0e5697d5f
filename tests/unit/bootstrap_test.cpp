#include <thread>

#include "base/os/process.hpp"
#include "bootstrap/join.hpp"
#include "expect.hpp"
#include "peerheap/peerheap.hpp"

namespace peerheap::test {
namespace {

using namespace std::chrono_literals;

void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads(static_cast<std::size_t>(count));
  for (int index = 0; auto& thread : threads) thread = std::jthread(body, index++);
}

TEST(Join, ReportsDifferentVersionsOnEveryRank) {
  const std::string id = os::random_token();
  on_threads(3, [&](int rank) {
    expect_error<Mismatch>([&] { bootstrap::join({id, rank, 3}, rank == 1 ? "9.9.9" : "1.0.0", 10s); },
                           {"9.9.9", "1.0.0"});
  });
}

TEST(Join, ReportsDifferentSizes) {
  const std::string id = os::random_token();
  on_threads(2, [&](int rank) {
    expect_error<Mismatch>([&] { bootstrap::join({id, rank, 2 + rank}, "1", 10s); }, {"of 2", "of 3"});
  });
}

TEST(Join, WorksThroughACallersAllGather) {
  const ThreadRanks ranks(3);
  on_threads(3, [&](int rank) {
    auto carrier = Communicator::from_threads(ranks, rank, {.timeout = 10s, .memory = Memory::host});
    const AllGather gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      const auto board = carrier.allocate<std::byte>(all.size());
      for (int peer = 0; peer < 3; ++peer)
        put(carrier, board.slice(static_cast<std::size_t>(rank) * mine.size(), mine.size()), mine, peer);
      barrier(carrier);
      get(carrier, all, board, rank);
    };
    auto comm = Communicator::from_all_gather(rank, 3, gather, {.timeout = 10s, .memory = Memory::host});
    std::vector<int> values{rank};
    all_reduce(comm, values, values);
    EXPECT_EQ(values.front(), 3);
  });
  expect_error<InvalidArgument>([] { Communicator::from_all_gather(0, 2, [](auto, auto) {}); },
                                {"is not what rank 0 sent"});
  expect_error<InvalidArgument>([] { Communicator::from_all_gather(2, 2, [](auto, auto) {}); },
                                {"rank 2 is out of range"});
}

TEST(Join, ReportsOptionsThatDifferOrAreBadOnEveryRank) {
  const ThreadRanks differing(2);
  const ThreadRanks bad(2);
  on_threads(2, [&](int rank) {
    expect_error<Mismatch>(
        [&] { Communicator::from_threads(differing, rank, {.memory = Memory::host, .max_blocks = 1 + rank}); },
        {"max_blocks 1", "max_blocks 2"});
    expect_error<InvalidArgument>(
        [&] {
          Communicator::from_threads(bad, rank, {.memory = Memory::host, .workspace_bytes = rank == 1 ? 5U : 0U});
        },
        {"failed on rank 1", "workspace_bytes is 5"});
  });
}

TEST(Join, TimesOutOnAThreadThatNeverComes) {
  const ThreadRanks ranks(2);
  const auto join = [&] { Communicator::from_threads(ranks, 0, {.timeout = 50ms, .memory = Memory::host}); };
  EXPECT_EQ(expect_error<Timeout>(join, {"waiting for rank 1 in init"}).rank(), 1);
  expect_error<InvalidArgument>(join, {"has joined these ThreadRanks already"});
  expect_error<InvalidArgument>([] { const ThreadRanks too_many(65); }, {"1 to 64"});
}

}  // namespace
}  // namespace peerheap::test
