// Messages of middle size, which their sender leaves in a buffer of the receiver's.
#include <thread>

#include "conformance/message_harness.hpp"

namespace peerheap::test {
namespace {

std::size_t buffer_bytes(const Rank& rank) { return connections_of(rank).buffer_bytes(); }

/// Rank 0 sends them and is done before rank 1 begins.
void send_ahead(Rank& rank, const std::vector<Message>& messages) {
  rank.meet();
  if (rank.me == 0) {
    rank.run_alone([&] {
      for (const Message& message : messages)
        send(rank.comm, std::get<Send>(message).data, 1, std::get<Send>(message).tag, rank.stream);
    });
  }
  rank.meet();
}

/// Both ends of messages from rank 0 to rank 1.
Message one_way(const Rank& rank, Mail& mail, int tag, std::size_t number, std::size_t bytes) {
  return rank.me == 0 ? Message(mail.to(1, tag, number, bytes)) : Message(mail.from(0, tag, number, bytes));
}

TEST_P(TwoRanks, BuffersTwoMessagesForAnyKindOfReceive) {
  enum class Way : std::uint8_t { blocking, requests, one_batch, up_to, any_source, copy_engine };
  on_ranks([](Rank& rank) {
    Mail mail(rank, 2 * buffer_bytes(rank));
    const std::vector messages{one_way(rank, mail, 5, 0, buffer_bytes(rank)),
                               one_way(rank, mail, 5, 1, eager_limit + 1)};
    for (const Way way :
         {Way::blocking, Way::requests, Way::one_batch, Way::up_to, Way::any_source, Way::copy_engine}) {
      mail.load(static_cast<std::size_t>(way));
      send_ahead(rank, messages);
      const Work receive = rank.prepare([&] {
        if (rank.me == 0) return;
        if (way == Way::one_batch) return batch(rank.comm, messages, rank.stream).wait(rank.stream);
        for (const Message& message : messages) {
          const ArrayRef data = std::get<Recv>(message).data;
          const RecvOptions how{.up_to = way == Way::up_to, .copy_engine = way == Way::copy_engine};
          way == Way::requests ? irecv(rank.comm, data, 0, 5, rank.stream).wait(rank.stream)
                               : recv(rank.comm, data, way == Way::any_source ? any_source : 0, 5, rank.stream, how);
        }
      });
      rank.run_alone(receive);
      mail.check();
    }
  });
}

TEST_P(TwoRanks, KeepsTheOrderOfMessagesThatFindTheBuffersFull) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, 4 * mib);
    std::vector<Message> messages;
    for (const std::size_t bytes : {300'000U, 200'001U, 400'000U, 8U, 131'073U, 500'003U, 70'000U, 250'000U})
      messages.push_back(one_way(rank, mail, 2, messages.size(), bytes));
    connect(rank.comm, rank.next);
    const Work work = rank.prepare([&] {
      std::vector<Request> requests;
      requests.reserve(messages.size());
      for (const Message& message : messages) requests.push_back(batch(rank.comm, {message}, rank.stream));
      for (const Request& request : requests) request.wait(rank.stream);
    });
    for (std::size_t round = 0; round < 6; ++round) {
      mail.load(round);
      rank.meet();
      if (round % 3 == static_cast<std::size_t>(rank.me)) std::this_thread::sleep_for(5ms);
      rank.run_alone(work);
      mail.check();
    }
  });
}

TEST_P(TwoRanks, LetsOtherTagsPassBufferedMessages) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, very_large(rank) + (2 * mib));
    const std::vector first{one_way(rank, mail, 0, 0, 200'000), one_way(rank, mail, 0, 1, 300'000)};
    const std::vector later{one_way(rank, mail, 1, 2, very_large(rank)), one_way(rank, mail, 4, 3, 200'000)};
    mail.load();
    send_ahead(rank, first);
    rank.run([&] {
      for (const Message& message : later) batch(rank.comm, {message}, rank.stream).wait(rank.stream);
      if (rank.me == 1) batch(rank.comm, first, rank.stream).wait(rank.stream);
    });
    mail.check();
  });
}

TEST_P(FewPeers, ExchangesBufferedMessagesWithBothNeighboursHoweverLateOneIs) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, mib);
    const int back = rank.size == 2 ? 1 : 0;  // or the two directions would share a tag
    const std::vector<Message> messages{mail.from(rank.previous, 0, 0, 150'000), mail.to(rank.next, 0, 0, 150'000),
                                        mail.to(rank.previous, back, 1, 140'001),
                                        mail.from(rank.next, back, 1, 140'001)};
    const Work work = rank.prepare([&] {
      for (int turn = 0; turn < 3; ++turn) batch(rank.comm, messages, rank.stream).wait(rank.stream);
    });
    for (int round = 0; round < rounds(60); ++round) {
      mail.load(static_cast<std::size_t>(round));
      rank.meet();
      if (round % rank.size == rank.me) std::this_thread::sleep_for(std::chrono::microseconds(round * round / 4));
      rank.run_alone(work);
      mail.check();
    }
  });
}

TEST_P(TwoRanks, DeliversTheBuffersOfASenderThatHasLeft) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, (2 * buffer_bytes(rank)) + 64);
    const std::vector messages{one_way(rank, mail, 0, 0, buffer_bytes(rank)),
                               one_way(rank, mail, 0, 1, buffer_bytes(rank))};
    mail.load();
    send_ahead(rank, messages);
    if (rank.me == 0) rank.comm.close();
    rank.meet();
    if (rank.me == 0) return;
    std::this_thread::sleep_for(30ms);
    rank.run_alone([&] { batch(rank.comm, messages, rank.stream).wait(rank.stream); });
    mail.check();
  });
}

TEST_P(TwoRanks, ReportsABufferedMessageThatNobodyReceives) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, mib);
    send_ahead(rank, {one_way(rank, mail, 3, 0, 200'000)});
    if (rank.me == 1)
      expect_error<Mismatch>([&] { rank.comm.close(); },
                             {"without receiving rank 0's send(200000 bytes to rank 1, tag 3"});
    rank.meet();
  });
}

}  // namespace
}  // namespace peerheap::test
