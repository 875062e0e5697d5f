// Sends and receives that are refused, disagree, or get no answer.
#include <cmath>

#include "conformance/message_harness.hpp"

namespace peerheap::test {
namespace {

bool all_nan(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isnan(value); });
}

TEST_P(TwoRanks, RefusesABadMessageBeforeAnythingIsSent) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<std::int64_t>(100'000);
    const int peer = rank.next;
    const Send good{array.last(10), peer};
    const auto refuses = [&](const Message& first, const Message& second, const char* phrase) {
      expect_error<InvalidArgument>([&] { (void)batch(rank.comm, {good, first, second}, rank.stream); }, {phrase});
    };
    const auto part = [&](std::size_t at) { return array.subspan(at, 10); };
    refuses(good, Send{part(0), 2}, "message 2's peer 2 is out of range for 2 ranks");
    refuses(good, Recv{part(0), -1}, "peer -1");
    refuses(Send{part(0), peer, -1}, good, "message 1's tag -1");
    refuses(good, Recv{part(0), peer, -2}, "tags run from 0 to 2147483647");
    refuses(good, Send{part(0), any_source}, "message 2's peer -2147483648 is out of range");
    refuses(good, Recv{array, any_source, 0, {.copy_engine = true}}, "does not go with any source");
    refuses(good, Recv{{nullptr, 1, DataType::int32}, peer}, "message 2's array is a null pointer");
    refuses(Recv{part(9), peer}, Recv{part(0), peer, 1}, "messages 1 and 2 overlap");
    refuses(Send{array.first(50), peer}, Recv{part(20), peer}, "messages 1 and 2 overlap");
    refuses(Recv{part(0), peer}, Recv{part(10), peer, 0, {.up_to = true, .length = &array[3]}}, "1 and 2 overlap");
    refuses(good, Recv{part(0), peer, 0, {.up_to = true, .length = &array[3]}}, "length lies within its array");
    refuses(good, Recv{part(0), peer, 0, {.length = &array[20]}}, "only for a receive with up_to");
    refuses(good, Recv{part(0), peer, 0, {.up_to = true, .copy_engine = true}}, "does not go with up_to");
    refuses(Send{array, peer, 0, {.copy_engine = true}}, Send{array, peer}, "this has 2");
    expect_error<InvalidArgument>([&] { send(rank.comm, array, 2, 0, rank.stream); }, {"send: peer 2"});
    expect_error<InvalidArgument>([&] { connect(rank.comm, 2); }, {"connect: peer 2"});

    const Request nothing = batch(rank.comm, {}, rank.stream);
    nothing.wait(rank.stream);
    EXPECT_TRUE(nothing.done());
    expect_error<InvalidArgument>([&] { (void)nothing.length(); }, {"no message 0"});

    // Had any of those been sent, it would come first.
    rank.fill(part(0), rank.me);
    rank.meet();
    rank.run_alone([&] {
      batch(rank.comm, {Send{part(0).first(3), peer}, Recv{part(10).first(3), peer}}, rank.stream).wait(rank.stream);
    });
    EXPECT_THAT(rank.read(part(10).first(3)), testing::Each(peer));
  });
}

TEST_P(TwoRanks, ReportsASendAndAReceiveThatDiffer) {
  struct Case {
    std::size_t sent;
    std::size_t expected;
    DataType type = DataType::float32;
    bool up_to = false;
  };
  for (const Case& it :
       {Case{3, 4}, Case{3, 5}, Case{5, 3}, Case{0, 1}, Case{1'000'000, 3}, Case{3, 1'000'000}, Case{100'000, 100'001},
        Case{100'000, 3}, Case{5, 5, DataType::int32}, Case{20'001, 20'000, DataType::float32, true}}) {
    on_ranks([&](Rank& rank) {
      const std::size_t count = rank.me == 0 ? it.sent : it.expected;
      Arena arena(rank, count * sizeof(float), false);
      auto* data = reinterpret_cast<float*>(arena.place(Bytes(count * sizeof(float))));
      connect(rank.comm, rank.next);
      const Work work = rank.prepare([&] {
        if (rank.me == 0) send(rank.comm, {data, count, it.type}, 1, 6, rank.stream);
        if (rank.me == 1) recv(rank.comm, {data, count}, 0, 6, rank.stream, {.up_to = it.up_to});
        wait_signal(rank.comm, rank.next, 0, rank.stream);  // where a sender that did not wait hears of it
      });
      rank.meet();
      const auto error = expect_error<Mismatch>(
          [&] { rank.run_alone(work); },
          {text("rank 0 called send(", it.sent, ' ', to_string(it.type), " to rank 1, tag 6)"),
           text("rank 1 called recv(", it.up_to ? "up to " : "", it.expected, " float32 from rank 0, tag 6)")});
      EXPECT_EQ(error.sequence(), 1);
      arena.take();
      if (rank.me == 1) {
        EXPECT_TRUE(all_nan(rank.processor.read(data, count)));
      }
      rank.meet();
    });
  }
}

TEST_P(TwoRanks, TimesOutOnAReceiveThatNobodyAnswers) {
  options.timeout = 300ms;
  on_ranks([](Rank& rank) {
    const auto in = rank.ordinary<float>(100'000);
    const auto later = rank.ordinary<float>(10);
    const auto length = rank.ordinary<std::int64_t>(1);
    for (const auto& array : {in, later}) rank.fill(array, 1.0F);
    rank.meet();
    connect(rank.comm, rank.next);
    const Work work = rank.prepare([&] {
      if (rank.me == 1) return send(rank.comm, later, 0, 16, rank.stream);
      recv(rank.comm, in, 1, 17, rank.stream, {.up_to = true, .length = length.data()});
      recv(rank.comm, later, 1, 16, rank.stream);
    });
    if (rank.me == 1) {
      rank.run_alone(work);
    } else {
      const auto error = expect_error<Timeout>([&] { rank.run_alone(work); }, {"waiting for rank 1", "tag 17"});
      EXPECT_EQ(std::pair(error.rank(), std::string(error.operation())), std::pair(1, std::string("recv")));
      EXPECT_TRUE(all_nan(rank.read(in)));
      EXPECT_EQ(rank.read(length).front(), -1);
      EXPECT_EQ(all_nan(rank.read(later)), rank.comm.gpu().has_value()) << "on the CPU it was never called";
    }
    rank.meet();
  });
}

TEST_P(TwoRanks, TimesOutOnALargeSendThatNobodyReceives) {
  options.timeout = 300ms;
  for (const bool copy_engine : {false, true}) {
    on_ranks([&](Rank& rank) {
      const auto out = rank.ordinary<std::byte>((copy_engine ? eager_limit : connections_of(rank).buffer_bytes()) + 1);
      rank.meet();
      if (rank.me == 0) {
        expect_error<Timeout>(
            [&] {
              const Request request = isend(rank.comm, out, 1, 2, rank.stream, {.copy_engine = copy_engine});
              rank.run_alone([&] { request.wait(rank.stream); });
            },
            {text("send(", out.size(), " bytes to rank 1, tag 2), message 1"), "waits for its receive"});
      }
      rank.meet();
    });
  }
}

TEST_P(ThreeRanks, BlamesThePeerOfABatchThatHasLeft) {
  on_ranks([](Rank& rank) {
    const auto in = rank.ordinary<float>(2);
    rank.meet();
    if (rank.me == 2) rank.comm.close();
    if (rank.me == 0) {
      expect_error<PeerLost>(
          [&] {
            rank.run_alone(
                [&] { batch(rank.comm, {Recv{in.first(1), 1}, Recv{in.last(1), 2}}, rank.stream).wait(rank.stream); });
          },
          {"rank 2 left"});
    }
    rank.meet();
  });
}

TEST_P(TwoRanks, ReportsAFirstSendToARankThatHasLeft) {
  on_ranks([](Rank& rank) {
    const auto out = rank.ordinary<float>(1);
    if (rank.me == 1) rank.comm.close();
    rank.meet();
    if (rank.me == 0)
      expect_error<PeerLost>([&] { send(rank.comm, out, 1, 0, rank.stream); }, {"rank 1 left", "connect"});
  });
}

}  // namespace
}  // namespace peerheap::test
