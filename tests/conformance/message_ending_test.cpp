// What becomes of requests and messages that are left, at their deadline and at `close`.
#include <thread>

#include "conformance/message_harness.hpp"

namespace peerheap::test {
namespace {

TEST_P(TwoRanks, RunsARequestsDeadlineFromItsWait) {
  options.timeout = 500ms;
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(2);
    rank.fill(array, rank.me);
    connect(rank.comm, rank.next);
    if (rank.me == 1) {
      std::this_thread::sleep_for(1200ms);
      send(rank.comm, array.first(1), 0, 99, rank.stream);
      return rank.meet();
    }
    const Request stop = irecv(rank.comm, array.first(1), 1, 99, rank.stream);
    const Request never = irecv(rank.comm, array.last(1), any_source, 98, rank.stream);
    while (!stop.done()) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(rank.read(array).front(), 1);
    expect_error<Timeout>([&] { (void)never.source(); }, {"after 0.5 s in recv(1 int32 from any rank, tag 98)"});
    rank.meet();
  });
}

TEST_P(TwoRanks, FinishesSendsAndCancelsUnmatchedReceivesAtClose) {
  options.timeout = 1h;
  on_ranks([](Rank& rank) {
    const auto large = rank.ordinary<int>(300'000);
    const auto unused = rank.ordinary<float>(10);
    rank.fill(large, rank.me + 1);
    rank.fill(unused, 5.0F);
    rank.meet();
    const Request never = irecv(rank.comm, unused, rank.next, 7, rank.stream);
    if (rank.me == 0) {
      (void)isend(rank.comm, large, 1, 0, rank.stream);
    } else {
      std::this_thread::sleep_for(100ms);
      recv(rank.comm, large, 0, 0, rank.stream);
    }
    rank.comm.close();
    EXPECT_THAT(rank.read(large), testing::Each(1));
    EXPECT_THAT(rank.read(unused), testing::Each(5.0F));
    expect_error<InvalidArgument>([&] { never.wait(rank.stream); }, {"the receive was cancelled"});
    expect_error<InvalidArgument>([&] { (void)never.done(); }, {"done: the receive was cancelled"});
    expect_error<InvalidArgument>([&] { (void)never.length(); }, {"length: the receive was cancelled"});
    expect_error<InvalidArgument>([&] { (void)never.source(); }, {"source: the receive was cancelled"});
  });
}

TEST_P(TwoRanks, ReportsAMismatchThatOnlyCloseFinds) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(8);
    connect(rank.comm, rank.next);
    rank.meet();
    const Request request = rank.me == 0 ? irecv(rank.comm, array.first(4), 1, 0, rank.stream) : Request();
    std::this_thread::sleep_for(300ms);  // until nothing but `close` looks for the message
    try {
      if (rank.me == 1) rank.run_alone([&] { send(rank.comm, array, 0, 0, rank.stream); });
    } catch (const Mismatch&) {  // NOLINT(bugprone-empty-catch): a GPU's receiver finds it at once
    }
    rank.meet();
    if (rank.me == 0) expect_error<Mismatch>([&] { rank.comm.close(); }, {"recv(4 int32", "send(8 int32"});
    rank.meet();
    if (rank.me == 1)
      expect_error<Mismatch>([&] { rank.run_alone([&] { barrier(rank.comm, rank.stream); }); }, {"recv(4 int32"});
  });
}

TEST_P(TwoRanks, CompletesAReceiveAtCloseIfItsMessageHasCome) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(10);
    rank.fill(array, rank.me);
    rank.meet();
    const Request request = rank.me == 0 ? irecv(rank.comm, array, 1, 0, rank.stream) : Request();
    rank.meet();
    if (rank.me == 1) rank.run_alone([&] { send(rank.comm, array, 0, 0, rank.stream); });
    rank.meet();
    rank.comm.close();
    request.wait(rank.stream);
    EXPECT_THAT(rank.read(array), testing::Each(1));
  });
}

TEST_P(TwoRanks, ReportsAMessageThatNobodyReceives) {
  // Tag 8 has a queue of its own, and 12 and 16 share one, from which a receive for 16 takes 12's header too.
  struct Case {
    int unread;
    int received;
    bool sent_after_close = false;
  };
  for (const Case& it : {Case{8, 12}, Case{12, 8}, Case{12, 16}, Case{8, 8, true}, Case{12, 8, true}}) {
    on_ranks([&](Rank& rank) {
      const auto array = rank.ordinary<int>(3);
      const auto pass = [&](int tag, bool receives) {
        if (rank.me == 0) rank.run_alone([&] { send(rank.comm, array, 1, tag, rank.stream); });
        if (rank.me == 1 && receives) rank.run_alone([&] { recv(rank.comm, array, 0, tag, rank.stream); });
      };
      rank.meet();
      pass(8, true);
      if (!it.sent_after_close) pass(it.unread, false);
      pass(it.received, true);
      rank.meet();
      if (it.sent_after_close && rank.me == 1) rank.comm.close();
      rank.meet();
      if (it.sent_after_close) pass(it.unread, false);
      if (rank.me == (it.sent_after_close ? 0 : 1)) {
        expect_error<Mismatch>(
            [&] { rank.comm.close(); },
            {text("rank 1 closed without receiving rank 0's send(3 int32 to rank 1, tag ", it.unread)});
      }
      rank.meet();
    });
  }
}

TEST_P(FewPeers, GivesShortMessagesLittleMemory) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<std::int64_t>(static_cast<std::size_t>(rank.size) + 1);
    std::vector<Message> messages;
    for (int peer = 0; peer < rank.size; ++peer)
      messages.insert(messages.end(), {Send{array.last(1), peer}, Recv{{array.data() + peer, 1}, peer}});
    rank.meet();
    rank.run([&] { batch(rank.comm, messages, rank.stream).wait(rank.stream); });
    // A GPU's memory comes in pages of 2 MiB, which the senders share.
    const std::size_t page = detail::context_of(rank.comm).backend().granularity();
    EXPECT_LT(connections_of(rank).bytes_for(rank.previous),
              (850 * kib) + (page / static_cast<std::size_t>(rank.size)));
  });
}

}  // namespace
}  // namespace peerheap::test
