// Sends and receives between ranks on different machines.
#include "conformance/harness.hpp"

namespace peerheap::test {
namespace {

TEST_P(Machines, ExchangeMessagesWithAllRanksInOneBatch) {
  on_ranks([](Rank& rank) {
    for (const std::size_t count : {std::size_t{0}, std::size_t{3}, std::size_t{300'001}}) {
      const auto ranks = static_cast<std::size_t>(rank.size);
      const auto out = rank.ordinary<int>(2 * ranks * count);
      const auto in = rank.ordinary<int>(2 * ranks * count);
      const auto part = [&](std::span<int> all, int peer, int tag) {
        return all.subspan(static_cast<std::size_t>((2 * peer) + tag) * count, count);
      };
      std::vector<Message> messages;
      for (int peer = 0; peer < rank.size; ++peer) {
        connect(rank.comm, peer);
        for (const int tag : {0, 1}) {
          messages.emplace_back(Recv{part(in, peer, tag), peer, tag});
          messages.emplace_back(Send{part(out, peer, tag), peer, tag});
        }
      }
      const Work call = rank.prepare([&] { batch(rank.comm, messages, rank.stream).wait(rank.stream); });
      for (int round = 0; round < 3; ++round) {
        const auto mark = [&](int from, int to, int tag) { return (round * 1000) + (from * 100) + (to * 10) + tag; };
        for (int each = 0; each < 2 * rank.size; ++each)
          rank.fill(part(out, each / 2, each % 2), mark(rank.me, each / 2, each % 2));
        rank.run_alone(call);
        for (int each = 0; each < 2 * rank.size; ++each)
          EXPECT_EQ(std::ranges::count(rank.read(part(in, each / 2, each % 2)), mark(each / 2, rank.me, each % 2)),
                    count);
      }
    }
  });
}

TEST_P(Machines, AnswerAMessageWithinTheBatchThatSentIt) {
  on_ranks([](Rank& rank) {
    const int far = far_from(rank, 0);
    const auto x = rank.ordinary<int>(300'000);
    const auto y = rank.ordinary<int>(300'000);
    rank.fill(x, 40 + rank.me);
    rank.run([&] {
      if (rank.me == 0) batch(rank.comm, {Send{x, far, 1}, Recv{y, far, 2}}, rank.stream).wait(rank.stream);
      if (rank.me != far) return;
      recv(rank.comm, y, 0, 1, rank.stream);
      send(rank.comm, y, 0, 2, rank.stream);
    });
    if (rank.me == 0) {
      EXPECT_THAT(rank.read(y), testing::Each(40));
    }
    rank.meet();
  });
}

TEST_P(Machines, ReportMessagesThatWouldCross) {
  on_ranks([](Rank& rank) {
    const int far = far_from(rank, 0);
    const auto x = rank.ordinary<float>(100);
    rank.fill(x, 1.0F);
    if (rank.me == 0) rank.run_alone([&] { send(rank.comm, x, far, 5, rank.stream); });
    if (rank.me == far) {
      expect_error<Mismatch>(
          [&] { rank.run_alone([&] { recv(rank.comm, x, 0, 6, rank.stream); }); },
          {"recv(100 float32 from rank 0, tag 6)", text("send(100 float32 to rank ", far, ", tag 5)"), "in one order"});
      EXPECT_THAT(rank.read(x), testing::Each(IsNan()));
    }
    rank.meet();
  });
}

TEST_P(Machines, NeverAcceptAMessageOfAnotherSize) {
  options.timeout = GetParam().on_gpu ? 3s : 1s;
  for (const std::size_t sent : {std::size_t{3}, std::size_t{5}}) {
    on_ranks([&](Rank& rank) {
      const int far = far_from(rank, 0);
      Arena arena(rank, 20, false);
      std::byte* x = arena.place(untouched(rank.me == 0 ? 4 * sent : 16));
      if (rank.me == far) {
        expect_error<Error>(
            [&] { rank.run_alone([&] { recv(rank.comm, {x, 4, DataType::int32}, 0, 0, rank.stream); }); },
            {"recv(4 int32 from rank 0"});
        EXPECT_EQ(arena.take(), untouched(16));
      } else if (rank.me == 0) {
        (void)isend(rank.comm, {x, sent, DataType::int32}, far, 0, rank.stream);
      }
      rank.meet();
    });
  }
}

}  // namespace
}  // namespace peerheap::test
