// Sends and receives that can be matched complete, whatever their number, sizes, tags and order.
#include <numeric>
#include <random>
#include <thread>

#include "conformance/message_harness.hpp"

namespace peerheap::test {
namespace {

void wait_for(Rank& rank, const std::vector<Request>& requests) {
  for (const Request& request : requests) request.wait(rank.stream);
}

Request post(Rank& rank, const Message& message) { return batch(rank.comm, {message}, rank.stream); }

std::vector<Request> post_each(Rank& rank, std::span<const Message> messages) {
  std::vector<Request> requests(messages.size());
  std::ranges::transform(messages, requests.begin(), [&](const Message& message) { return post(rank, message); });
  return requests;
}

void block_on(Rank& rank, const Message& message) {
  if (const auto* it = std::get_if<Send>(&message)) send(rank.comm, it->data, it->peer, it->tag, rank.stream);
  if (const auto* it = std::get_if<Recv>(&message))
    recv(rank.comm, it->data, it->peer, it->tag, rank.stream, it->options);
}

/// Rank 0's sends, or rank 1's receives, with a tag each.
std::vector<Message> tagged(Rank& rank, Mail& mail, int count, std::size_t bytes) {
  std::vector<Message> messages;
  for (int tag = 0; tag < count; ++tag) {
    const auto number = static_cast<std::size_t>(tag);
    messages.push_back(rank.me == 0 ? Message(mail.to(1, tag, number, bytes)) : mail.from(0, tag, number, bytes));
  }
  mail.load();
  return messages;
}

TEST_P(TwoRanks, MatchesMoreTaggedRequestsThanThePeerHasRoomFor) {
  on_ranks([](Rank& rank) {
    for (const bool reversed : {false, true}) {
      Mail mail(rank, 2 * mib);
      auto messages = tagged(rank, mail, 100, 16 * kib);
      if (rank.me == 1 && reversed) std::ranges::reverse(messages);
      const Work work = rank.prepare([&] {
        std::vector<Request> requests;
        for (const Message& message : messages)
          rank.me == 0 ? requests.push_back(post(rank, message)) : block_on(rank, message);
        wait_for(rank, requests);
      });
      if (rank.me == 1) std::this_thread::sleep_for(200ms);
      rank.run_alone(work);
      mail.check();
    }
  });
}

TEST_P(TwoRanks, MatchesTheLastOfManyReceivesFirst) {
  on_ranks([](Rank& rank) {
    const auto answer = rank.ordinary<int>(1);
    for (const std::size_t bytes : {std::size_t{8}, eager_limit + 1}) {
      Mail mail(rank, 40 * (bytes + 32));
      const auto messages = tagged(rank, mail, 33, bytes);
      rank.meet();
      rank.run([&] {
        if (rank.me == 0) {
          block_on(rank, messages.back());
          recv(rank.comm, answer, 1, 0, rank.stream);
          for (const Message& message : std::span(messages).first(32)) block_on(rank, message);
          return;
        }
        const auto requests = post_each(rank, messages);
        requests.back().wait(rank.stream);
        send(rank.comm, answer, 0, 0, rank.stream);
        wait_for(rank, requests);
      });
      mail.check();
    }
  });
}

TEST_P(TwoRanks, MatchesALongBatchOfLargeSendsThatAreReceivedSinglyInReverse) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, 33 * (eager_limit + 64));
    auto messages = tagged(rank, mail, 33, eager_limit + 8);
    std::ranges::reverse(rank.me == 1 ? std::span(messages) : std::span<Message>());
    rank.meet();
    rank.run([&] {
      if (rank.me == 0) return batch(rank.comm, messages, rank.stream).wait(rank.stream);
      for (const Message& message : messages) block_on(rank, message);
    });
    mail.check();
  });
}

TEST_P(TwoRanks, MatchesReceivesThatBothRanksPostBeforeAnySend) {
  on_ranks([](Rank& rank) {
    for (const std::size_t bytes : {std::size_t{100}, mib}) {
      Mail mail(rank, 20 * (bytes + 32));
      std::vector<Message> messages;
      for (std::size_t i = 0; i < 20; ++i) {
        const auto tag = static_cast<int>(i % 10);
        messages.push_back(i < 10 ? Message(mail.from(rank.next, tag, i, bytes))
                                  : mail.to(rank.next, tag, i - 10, bytes));
      }
      mail.load();
      rank.meet();
      rank.run([&] { wait_for(rank, post_each(rank, messages)); });
      mail.check();
    }
  });
}

TEST_P(TwoRanks, MatchesARequestWhileItsRankWaitsInACollective) {
  on_ranks([](Rank& rank) {
    for (const int early : {0, 1}) {
      Mail mail(rank, 4 * mib);
      const Message message = tagged(rank, mail, 1, 3 * mib).front();
      const Work work = rank.prepare([&] {
        const Request request = rank.me == early ? post(rank, message) : (block_on(rank, message), Request());
        for (int i = 0; i < 2; ++i) barrier(rank.comm, rank.stream);
        request.wait(rank.stream);
      });
      if (rank.me != early) std::this_thread::sleep_for(300ms);
      rank.run_alone(work);
      mail.check();
    }
  });
}

TEST_P(TwoRanks, MatchesASendThatFindsRoomBeforeItsReceive) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, 2 * mib);
    auto messages = tagged(rank, mail, 100, 5000);
    for (std::size_t i = 0; rank.me == 1 && i < messages.size(); i += 2) std::swap(messages[i], messages[i + 1]);
    const Work work = rank.prepare([&] {
      for (const Message& message : messages) block_on(rank, message);
    });
    if (rank.me == 1) std::this_thread::sleep_for(50ms);
    rank.run_alone(work);
    mail.check();
  });
}

TEST_P(TwoRanks, MatchesAsManyRequestsAsItsLimitAndRefusesOneMore) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t count = request_limit;
    const auto array = rank.ordinary<int>(count + 1);
    std::vector<int> values(count + 1);
    std::iota(values.begin(), values.end(), 0);
    rank.me == 0 ? rank.processor.write(array.data(), values) : rank.fill(array, 0);
    const auto tag_of = [](std::size_t i) { return static_cast<int>(i * 100'003); };
    std::vector<Message> messages;
    for (std::size_t i = 1; i <= count; ++i)
      messages.push_back(rank.me == 0 ? Message(Send{{&array[i], 1}, 1, tag_of(i)})
                                      : Recv{{&array[i], 1}, 0, tag_of(i)});
    if (rank.me == 1) std::ranges::reverse(messages);

    // The receiver's are posted singly and first. Then the sender's are first, as a batch that none can be missing
    // from.
    for (const int early : {1, 0}) {
      if (rank.me == early) {
        if (early == 0) (void)batch(rank.comm, messages, rank.stream);
        for (const Message& message : early == 1 ? std::span(messages) : std::span<Message>())
          (void)post(rank, message);
        expect_error<InvalidArgument>([&] { (void)post(rank, messages.front()); },
                                      {"more than 20000", early == 0 ? "sends to rank 1" : "receives from rank 0"});
      }
      rank.meet();
      if (rank.me != early) {
        block_on(rank, early == 0 ? messages.front() : messages.back());
        (void)batch(rank.comm, std::span(messages).subspan(early == 0 ? 1 : 0, count - 1), rank.stream);
      }
      rank.comm.synchronize();
      EXPECT_TRUE(rank.read(array) == values);
      if (rank.me == 1) rank.fill(array, 0);
    }
  });
}

TEST_P(ThreeRanks, MatchesAReceiveFromAnySource) {
  on_ranks([](Rank& rank) {
    for (const std::size_t count : {std::size_t{3}, std::size_t{100'000}}) {
      const auto out = rank.ordinary<int>(count);
      const auto in = rank.ordinary<int>(4 * count);
      const int tag = count == 3 ? 0 : tag_limit - 1;
      rank.fill(out, rank.me);
      rank.meet();
      std::vector<Request> requests;
      rank.run([&] {
        for (std::size_t i = 0; i < 4; ++i) {
          if (rank.me == 0)
            requests.push_back(irecv(rank.comm, in.subspan(i * count, count), any_source, tag, rank.stream));
          if (rank.me != 0 && i < 2) send(rank.comm, out, 0, tag, rank.stream);
        }
        wait_for(rank, requests);
      });
      std::vector<int> sources;
      for (const Request& request : requests) {
        EXPECT_THAT(rank.read(in.subspan(sources.size() * count, count)), testing::Each(request.source()));
        sources.push_back(request.source());
      }
      if (rank.me == 0) {
        EXPECT_THAT(sources, testing::UnorderedElementsAre(1, 1, 2, 2));
      }
    }
  });
}

/// A program that is correct under MPI's rules, even if every send waits for its receive. Its messages and barriers
/// have one order, in which ranks make their blocking calls. A request is posted then or earlier, and waited for then
/// or later.
class RandomProgram {
 public:
  RandomProgram(Rank& rank, unsigned seed) : rank_(rank), mail_(rank, 16 * mib), random_(seed) {
    constexpr std::array tags{0, 1, 4, 5, 32767, 32768 + 5, 1 << 30, int{tag_limit - 1}};
    const std::size_t variety = 1 + below(tags.size());
    const std::size_t fixed_bytes = below(3) == 0 ? 5000 : 0;  // enough of one size use up its slots
    reach_ = std::array<std::size_t, 3>{3, 20, 2 * length}.at(below(3));
    for (std::size_t now = 0; now < length; ++now) {
      if (below(30) == 0) steps_.emplace(Time{now, Phase::block}, [this] { barrier(rank_.comm, rank_.stream); });
      const int from = below(2) == 0 ? 0 : any_rank();
      const int to = below(2) == 0 ? 1 : any_rank();
      // Only one rank sends with such a tag, so a receive from any source has one right answer.
      const bool private_tag = below(5) == 0;
      const int tag = private_tag ? 1000 + from : tags.at(below(variety));
      const std::size_t bytes = fixed_bytes != 0 && below(8) != 0 ? fixed_bytes : below(std::size_t{8} << below(17));
      const bool any = private_tag && below(2) == 0;
      const bool up_to = below(6) == 0;
      add({from, to, tag, true}, now, [&] { return mail_.to(to, tag, now, bytes); });
      add({from, to, tag, false}, now,
          [&] { return Recv{mail_.from(from, tag, now, bytes).data, any ? any_source : from, tag, {.up_to = up_to}}; });
    }
  }

  void run() {
    const Work work = rank_.prepare([this] {
      for (const auto& [time, step] : steps_) step();
    });
    for (std::size_t round = 0; round < 2; ++round) {
      mail_.load(round);
      rank_.meet();
      rank_.run_alone(work);
      mail_.check();
      rank_.meet();
    }
  }

 private:
  static constexpr std::size_t length = 120;

  enum class Phase : std::uint8_t { post, block, wait };
  using Time = std::pair<std::size_t, Phase>;
  using End = std::tuple<int, int, int, bool>;  // sender, receiver, tag, and whether it sends

  std::size_t below(std::size_t limit) { return random_() % limit; }
  int any_rank() { return static_cast<int>(below(static_cast<std::size_t>(rank_.size))); }

  void add(const End& end, std::size_t now, const std::function<Message()>& describe) {
    const auto& [from, to, tag, sends] = end;
    const bool blocks = from != to && below(reach_ > length ? 12 : 3) == 0;
    std::size_t& earliest = earliest_[end];
    const std::size_t posted = blocks ? now : std::max(earliest, now - std::min(now, below(reach_)));
    const std::size_t awaited = now + below(reach_);
    earliest = blocks ? now + 1 : posted;
    if (rank_.me != (sends ? from : to)) return;
    const Message message = describe();
    if (blocks) return (void)steps_.emplace(Time{now, Phase::block}, [this, message] { block_on(rank_, message); });
    const auto request = std::make_shared<Request>();
    steps_.emplace(Time{posted, Phase::post}, [this, request, message] { *request = post(rank_, message); });
    steps_.emplace(Time{awaited, Phase::wait}, [this, request] { request->wait(rank_.stream); });
  }

  Rank& rank_;
  Mail mail_;
  std::mt19937 random_;
  std::size_t reach_;
  std::map<End, std::size_t> earliest_;  // for the next post
  std::multimap<Time, Work> steps_;
};

TEST_P(FewPeers, MatchesRandomProgramsThatAreCorrectUnderMpisRules) {
  const int programs = GetParam().ranks <= 3 ? 12 : 2;
  on_ranks([programs](Rank& rank) {
    for (int seed = 0; seed < (os::env("PEERHEAP_SOAK") ? 25 * programs : programs); ++seed) {
      SCOPED_TRACE(text("seed ", seed));
      RandomProgram(rank, static_cast<unsigned>((100 * seed) + rank.size)).run();
    }
  });
}

}  // namespace
}  // namespace peerheap::test
