// Sends and receives that succeed.
#include <algorithm>
#include <random>
#include <thread>

#include "conformance/message_harness.hpp"
#include "ops/p2p/messenger.hpp"

namespace peerheap::test {
namespace {

namespace p2p = kernel::p2p;

void deliver(Rank& rank, Mail& mail, const std::vector<Message>& messages, int rounds = 1) {
  const Work work = rank.prepare([&] { batch(rank.comm, messages, rank.stream).wait(rank.stream); });
  for (int round = 0; round < rounds; ++round) {
    mail.load(static_cast<unsigned>(round));
    rank.meet();
    rank.run_alone(work);
    mail.check();
    rank.meet();
  }
}

TEST_P(Conformance, PassesMessagesRoundARing) {
  on_ranks([](Rank& rank) {
    const auto mine = rank.ordinary<int>(3);
    const auto theirs = rank.comm.allocate<int>(3);
    rank.fill(mine, rank.me + 7);
    rank.run([&] {
      send(rank.comm, mine, rank.next, tag_limit - 1, rank.stream);
      recv(rank.comm, theirs, rank.previous, tag_limit - 1, rank.stream);
    });
    EXPECT_THAT(rank.read(theirs), testing::Each(rank.previous + 7));
    EXPECT_LE(connections_of(rank).bytes_for(rank.previous), 3 * mib);
    rank.meet();
    connect(rank.comm, rank.previous);
    EXPECT_LE(connections_of(rank).bytes_for(rank.previous), 48 * mib);
    rank.meet();
    if (rank.size > 3) {
      EXPECT_EQ(connections_of(rank).bytes_for((rank.me + rank.size - 2) % rank.size), 0);
    }
  });
}

TEST_P(ThreeRanks, ExchangesMessagesOfEverySize) {
  on_ranks([](Rank& rank) {
    std::vector<std::size_t> sizes{0, 1, 3, 127, 129, very_large(rank)};
    for (const std::size_t limit :
         {std::size_t{512}, 4 * kib, 8 * kib, eager_limit, std::size_t{connections_of(rank).buffer_bytes()},
          row_bytes(rank), 4 * row_bytes(rank)})
      sizes.insert(sizes.end(), {limit - 1, limit, limit + 1});
    for (const std::size_t bytes : sizes) {
      SCOPED_TRACE(text(bytes, " bytes"));
      Mail mail(rank, (2 * bytes) + 64);
      deliver(rank, mail, {mail.to(rank.next, 0, bytes, bytes), mail.from(rank.previous, 0, bytes, bytes)});
    }
  });
}

TEST_P(FewPeers, CompletesABatchInAnyOrderWithAllRanksAndItself) {
  on_ranks([](Rank& rank) {
    const std::array<std::size_t, 7> sizes{0, 5, 2000, 20'001, 70'000, 128 * kib, 300'003};
    const int tags = rank.size <= 4 ? 3 : 1;
    for (const std::size_t repeats : {1U, rank.size <= 3 ? 12U : 3U}) {  // one batch or a few, and many
      std::mt19937 random(static_cast<unsigned>(rank.me));
      std::vector<std::tuple<int, int, bool>> order;
      for (int peer = 0; peer < rank.size; ++peer) {
        for (int tag = 0; tag < tags; ++tag) {
          for (const bool sends : {false, true}) order.insert(order.end(), repeats, {peer, tag, sends});
        }
      }
      std::ranges::shuffle(order, random);
      Mail mail(rank, order.size() * (sizes.back() + 32));
      std::map<std::tuple<int, int, bool>, std::size_t> seen;
      std::vector<Message> messages;
      for (const auto& [peer, tag, sends] : order) {
        const std::size_t number = (seen[{peer, tag, sends}]++ * 3) + static_cast<unsigned>(tag);
        const auto pair = static_cast<unsigned>(sends ? (2 * rank.me) + peer : (2 * peer) + rank.me);
        const std::size_t bytes = sizes.at((number + pair) % sizes.size());
        messages.push_back(sends ? Message(mail.to(peer, tag, number, bytes)) : mail.from(peer, tag, number, bytes));
      }
      deliver(rank, mail, messages, 2);
    }
  });
}

TEST_P(TwoRanks, KeepsActivationsAndGradientsApartWhenBothSendLargeOnesFirst) {
  on_ranks([](Rank& rank) {
    const std::size_t bytes = very_large(rank);
    const auto first = static_cast<unsigned>(rank.me);
    Mail mail(rank, 4 * (bytes + 32));
    deliver(rank, mail,
            {mail.to(rank.next, rank.me, first, bytes), mail.to(rank.next, rank.next, 1 - first, bytes),
             mail.from(rank.next, rank.me, first, bytes), mail.from(rank.next, rank.next, 1 - first, bytes)},
            2);
  });
}

TEST_P(ThreeRanks, FinishesPartOfABatchThatItsLatePeerWaitsFor) {
  on_ranks([](Rank& rank) {
    const std::size_t bytes = very_large(rank);
    Mail mail(rank, 2 * (bytes + 32));
    const Recv in = mail.from(rank.previous, 0, 0, bytes);
    const Send out = mail.to(rank.next, 0, 0, bytes);
    mail.load();
    rank.meet();
    rank.run([&] {
      if (rank.me == 0) return batch(rank.comm, {in, out}, rank.stream).wait(rank.stream);
      recv(rank.comm, in.data, in.peer, 0, rank.stream);
      send(rank.comm, out.data, out.peer, 0, rank.stream);
    });
    mail.check();
  });
}

TEST_P(TwoRanks, SendsAsManyEagerMessagesAsItPromisesBeforeAnyIsReceived) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, 12 * mib);
    std::vector<Send> sends;
    std::vector<Recv> receives;
    for (std::size_t i = 0; i < 200 + 32; ++i) {
      const std::size_t bytes = i < 200 ? 4 * kib : eager_limit;
      sends.push_back(mail.to(rank.next, static_cast<int>(i / 2), i, bytes));
      receives.push_back(mail.from(rank.next, static_cast<int>(i / 2), i, bytes));
    }
    std::ranges::stable_sort(receives, std::greater(), &Recv::tag);
    mail.load();
    rank.run([&] {
      for (const Send& it : sends) send(rank.comm, it.data, it.peer, it.tag, rank.stream);
    });
    rank.meet();
    rank.run([&] {
      for (const Recv& it : receives) recv(rank.comm, it.data, it.peer, it.tag, rank.stream);
    });
    mail.check();
  });
}

TEST_P(TwoRanks, HoldsBackASenderThatRunsAheadAndPassesAMessageThatWaits) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t count = 1100;  // more than a label can number
    Mail mail(rank, 8 * mib);
    std::vector<Message> messages;
    for (std::size_t i = 0; i <= count; ++i) {
      const int tag = i == 0 ? 9 : 0;
      const std::size_t bytes = i < 60 ? 40'000 : i;
      messages.push_back(rank.me == 0 ? Message(mail.to(1, tag, i, bytes)) : mail.from(0, tag, i, bytes));
    }
    if (rank.me == 1) std::ranges::rotate(messages, messages.begin() + 1);
    mail.load();
    const Work work = rank.prepare([&] {
      for (std::size_t queued = 0; const Message& message : messages) {
        // A thread that finds its stream's queue full holds up the launches of all others.
        if (++queued % 200 == 0 && GetParam().mode != Mode::graph) rank.comm.synchronize(rank.stream);
        if (const auto* it = std::get_if<Send>(&message)) send(rank.comm, it->data, 1, it->tag, rank.stream);
        if (const auto* it = std::get_if<Recv>(&message)) recv(rank.comm, it->data, 0, it->tag, rank.stream);
      }
    });
    if (rank.me == 1) std::this_thread::sleep_for(50ms);
    rank.run_alone(work);
    mail.check();
  });
}

TEST_P(TwoRanks, RunsRequestsWithOtherTagsBesideEachOther) {
  on_ranks([](Rank& rank) {
    const std::size_t bytes = very_large(rank);
    Mail mail(rank, 4 * (bytes + 32));
    const std::array ins{mail.from(rank.next, 1, 1, bytes), mail.from(rank.next, 0, 0, bytes)};
    const std::array outs{mail.to(rank.next, 0, 0, bytes), mail.to(rank.next, 1, 1, bytes)};
    mail.load();
    rank.meet();
    // Each receive is posted before any send, and the one that was posted second is needed first.
    const Request last = irecv(rank.comm, ins[0].data, rank.next, 1, rank.stream);
    const Request first = irecv(rank.comm, ins[1].data, rank.next, 0, rank.stream);
    isend(rank.comm, outs[0].data, rank.next, 0, rank.stream).wait(rank.stream);
    first.wait(rank.stream);
    rank.comm.synchronize(rank.stream);
    EXPECT_TRUE(first.done());
    EXPECT_FALSE(last.done());
    rank.meet();
    (void)isend(rank.comm, outs[1].data, rank.next, 1, rank.stream);
    rank.comm.synchronize();
    EXPECT_TRUE(last.done());
    mail.check();
  });
}

TEST_P(TwoRanks, KeepsTheOrderOfOneTagAcrossStreamsAndRequests) {
  on_ranks([](Rank& rank) {
    const std::array streams{rank.processor.new_stream(), rank.processor.new_stream()};
    Mail mail(rank, 16 * mib);
    std::vector<std::pair<Send, Recv>> pairs;
    for (std::size_t i = 0; i < 24; ++i) {
      const std::size_t bytes = i % 4 == 0 ? 300'000 : 1000;
      pairs.emplace_back(mail.to(rank.next, 3, i, bytes), mail.from(rank.next, 3, i, bytes));
    }
    mail.load();
    rank.meet();
    for (std::size_t i = 0; const auto& [out, in] : pairs) {
      (void)irecv(rank.comm, in.data, in.peer, 3, streams.at(i % 2));
      if (++i % 3 == 0) {
        (void)isend(rank.comm, out.data, out.peer, 3, streams.at(i % 2));
      } else {
        send(rank.comm, out.data, out.peer, 3, streams.at(i % 2));
      }
    }
    rank.comm.synchronize();
    mail.check();
  });
}

TEST_P(TwoRanks, MakesItsFirstSendWhileAReceiveWaitsOnAnotherStream) {
  on_ranks([](Rank& rank) {
    const std::array streams{rank.processor.new_stream(), rank.processor.new_stream()};
    const auto out = rank.ordinary<int>(100'000);
    const auto in = rank.ordinary<int>(100'000);
    rank.fill(out, rank.me + 1);
    rank.meet();
    recv(rank.comm, in, rank.next, 0, streams[0]);
    rank.meet();
    send(rank.comm, out, rank.next, 0, streams[1]);
    rank.comm.synchronize();
    EXPECT_THAT(rank.read(in), testing::Each(rank.next + 1));
  });
}

// CUDA waits for all kernels when it needs room for another stream, so this tries every number of the user's own.
TEST_P(ThreeRanks, NeedsNoNewStreamWhileAReceiveWaits) {
  const int lives = GetParam().memory == Memory::cuda && GetParam().mode == Mode::eager ? 64 : 1;
  for (int life = 0; life < lives && !HasFailure(); ++life) {
    on_ranks([life](Rank& rank) {
      for (int i = 0; i < life; ++i) (void)rank.processor.new_stream();
      const auto out = rank.ordinary<int>(100);
      const auto in = rank.ordinary<int>(100);
      rank.fill(out, rank.me + 1);
      rank.meet();
      Request receiving = irecv(rank.comm, in, rank.previous, 0, rank.stream);
      rank.meet();
      isend(rank.comm, out, rank.next, 0, rank.stream).wait(rank.stream);
      receiving.wait(rank.stream);
      rank.comm.synchronize(rank.stream);
      EXPECT_THAT(rank.read(in), testing::Each(rank.previous + 1));
    });
  }
}

TEST_P(TwoRanks, QueuesAWholeExchangeAndItsConsumerBehindAGate) {
  on_ranks([](Rank& rank) {
    const StreamRef held = rank.processor.new_stream();
    const std::size_t count = very_large(rank) / sizeof(int);
    const auto source = rank.comm.allocate<int>(count);
    const auto result = rank.comm.allocate<int>(count);
    const auto out = rank.ordinary<int>(count);
    const auto in = rank.ordinary<int>(count);
    for (const std::span<int> array : {result.slice(0, count), out, in}) rank.fill(array, -1);
    rank.fill(source, rank.me + 5);
    connect(rank.comm, rank.next);
    rank.meet();

    wait_signal(rank.comm, rank.me, 0, held);
    get(rank.comm, out, source, rank.me, held);
    const Request request = batch(rank.comm, {Send{out, rank.next}, Recv{in, rank.next}}, held);
    request.wait(held);
    put(rank.comm, result, in, rank.me, held);
    rank.meet();
    std::this_thread::sleep_for(20ms);
    EXPECT_FALSE(request.done());
    rank.meet();

    signal(rank.comm, rank.me, 0, rank.stream);
    rank.comm.synchronize(held);
    const std::vector values = rank.read(result);
    EXPECT_EQ(std::ranges::count(values, rank.next + 5), count);
  });
}

TEST_P(TwoRanks, ReportsTheTrueLengthOnBothSidesOfTheBus) {
  on_ranks([](Rank& rank) {
    const std::size_t room = very_large(rank) / sizeof(float);
    const auto out = rank.ordinary<float>(room);
    const auto in = rank.ordinary<float>(room);
    const auto length = rank.ordinary<std::int64_t>(1);
    rank.fill(out, 2.5F);
    connect(rank.comm, rank.next);
    Request request;
    const Work receive = rank.prepare([&] {
      if (rank.me == 0) return barrier(rank.comm, rank.stream);
      request = irecv(rank.comm, in, 0, 4, rank.stream, {.up_to = true, .length = length.data()});
      request.wait(rank.stream);
      barrier(rank.comm, rank.stream);
    });
    for (const std::size_t count : std::array<std::size_t, 6>{3, 0, 20'000, room / 2, room, 5}) {
      rank.fill(in, -1.0F);
      rank.meet();
      if (rank.me == 0) send(rank.comm, out.first(count), 1, 4, rank.stream);
      rank.run_alone(receive);
      if (rank.me == 0) continue;
      EXPECT_EQ(request.length(), count);
      EXPECT_EQ(rank.read(length).front(), count);
      const std::vector values = rank.read(in);
      EXPECT_EQ(std::ranges::count(std::span(values).first(count), 2.5F), count);
      EXPECT_EQ(std::ranges::count(values, -1.0F), room - count);
    }
  });
}

TEST_P(TwoRanks, KeepsTheLengthsOfManyRequests) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(7);
    std::vector<Request> requests;
    rank.meet();
    for (std::size_t i = 0; i < 600; ++i) {
      if (rank.me == 0) send(rank.comm, array.first(i % 7), 1, 0, rank.stream);
      if (rank.me == 1) requests.push_back(irecv(rank.comm, array, 0, 0, rank.stream, {.up_to = true}));
    }
    for (std::size_t i = 0; i < requests.size(); ++i) ASSERT_EQ(requests[i].length(), i % 7);
    rank.comm.synchronize();
  });
}

TEST_P(TwoRanks, LetsEitherEndUseACopyEngine) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, very_large(rank) + 100'000);
    Send out{};
    Recv in{};
    std::vector<Message> others{mail.to(rank.next, 1, 1, 40'000), mail.from(rank.next, 1, 1, 40'000)};
    if (rank.me == 0) out = mail.to(1, 0, 0, very_large(rank));
    if (rank.me == 1) in = mail.from(0, 0, 0, very_large(rank));
    for (const int ends : {1, 2, 3}) {
      out.options.copy_engine = (ends & 1) != 0;
      in.options.copy_engine = (ends & 2) != 0;
      deliver(rank, mail, {others[0], rank.me == 0 ? Message(out) : in, others[1]}, 2);
    }
  });
}

TEST_P(ThreeRanks, SendsToACopyEngineThatComesWhileAReceiveRuns) {
  on_ranks([](Rank& rank) {
    // A short last row ends some channels of the receive early.
    const std::array sizes{very_large(rank), row_bytes(rank) + (row_bytes(rank) / 2)};
    Mail mail(rank, sizes[0] + sizes[1] + 64);
    std::vector<Message> messages;
    if (rank.me == 0) messages = {mail.to(1, 0, 0, sizes[0]), mail.from(2, 0, 0, sizes[1])};
    if (rank.me == 2) messages = {mail.to(0, 0, 0, sizes[1])};
    if (rank.me == 1) std::get<Recv>(messages.emplace_back(mail.from(0, 0, 0, sizes[0]))).options.copy_engine = true;
    const Work work = rank.prepare([&] { batch(rank.comm, messages, rank.stream).wait(rank.stream); });
    mail.load();
    for (int round = 0; round < 40; ++round) {
      rank.meet();
      if (rank.me == 1) std::this_thread::sleep_for(std::chrono::microseconds(round * round / 2));
      rank.run_alone(work);
    }
    mail.check();
  });
}

TEST_P(ThreeRanks, TakesLargeMessagesFromAllRanksWithAllItsBlocks) {
  options.max_blocks = 64;
  on_ranks([](Rank& rank) {
    const std::size_t bytes = very_large(rank);
    Mail mail(rank, 4 * (bytes + 32));
    const std::array ins{mail.from(rank.next, 0, 0, bytes), mail.from(rank.previous, 0, 0, bytes)};
    const std::array outs{mail.to(rank.next, 0, 0, bytes), mail.to(rank.previous, 0, 0, bytes)};
    mail.load();
    rank.meet();
    for (const Recv& in : ins) (void)irecv(rank.comm, in.data, in.peer, 0, rank.stream);
    for (const Send& out : outs) (void)isend(rank.comm, out.data, out.peer, 0, rank.stream);
    rank.comm.synchronize();
    mail.check();
  });
}

TEST_P(TwoRanks, NeverTakesAStalePacketAcrossALapOfItsFlags) {
  on_ranks([](Rank& rank) {
    Mail mail(rank, 16 * kib);
    const std::vector<Message> longer{mail.to(rank.next, 0, 0, 500), mail.from(rank.next, 0, 0, 500)};
    const auto word = rank.ordinary<int>(2);
    detail::Context& context = detail::context_of(rank.comm);
    const p2p::Endpoint& at = ops::Messenger::of(context).endpoint();
    const std::byte* slot = connections_of(rank).open(rank.next, false, p2p::SizeClass::tiny);
    const auto tail = [&] { return rank.processor.read(slot + 64, 400); };
    deliver(rank, mail, longer);
    EXPECT_THAT(tail(), testing::Contains(testing::Ne(std::byte{0})));

    // Skips whole laps of the queue. The answer proves that a slot is free again, so only the queue's own are used.
    std::uint32_t position = 1;
    const auto ping_pong_past = [&](std::uint32_t target) {
      position += (target - 100 - position) / (2 * p2p::queue_depth) * (2 * p2p::queue_depth);
      for (const bool sends : {false, true}) {
        auto* cursor = reinterpret_cast<std::uint32_t*>(at.state->side(rank.next, sends).cursors);
        context.executor().write(cursor + 1, &position, sizeof(position));
      }
      context.executor().write(at.from(rank.next).consumed, &position, sizeof(position));
      rank.meet();
      for (; position != target; position += std::min(target - position, 200U)) {
        rank.run([&] {
          for (std::uint32_t i = 0; i < std::min(target - position, 200U); ++i) {
            if (rank.me == 1) recv(rank.comm, word.last(1), 0, 0, rank.stream);
            send(rank.comm, word.first(1), rank.next, 0, rank.stream);
            if (rank.me == 0) recv(rank.comm, word.last(1), 1, 0, rank.stream);
          }
        });
      }
      rank.meet();
    };
    ping_pong_past(p2p::Cursor::clear_every + 10);
    ping_pong_past(0);  // where the position wraps round too

    // The slot's next flag is that of the first message again, and none of that message may be left.
    EXPECT_THAT(tail(), testing::Each(std::byte{0}));
    rank.meet();
    deliver(rank, mail, longer, 3);
  });
}

TEST_P(ThreeRanks, MixesMessagesOfAllSizesWithLateRanks) {
  on_ranks([](Rank& rank) {
    std::mt19937 shared(static_cast<unsigned>(rank.size));
    std::mt19937 own(static_cast<unsigned>(rank.me));
    Mail mail(rank, 64 * mib);
    std::vector<std::vector<Message>> calls;
    for (std::size_t call = 0; call < 40; ++call) {
      std::vector<Message>& messages = calls.emplace_back();
      for (const auto& [to, from] : {std::pair(rank.next, rank.previous), std::pair(rank.previous, rank.next)}) {
        const std::size_t bytes = shared() % (std::size_t{64} << (shared() % 14));
        const int tag = static_cast<int>(shared() % 5);
        messages.insert(messages.end(), {mail.to(to, tag, call, bytes), mail.from(from, tag, call, bytes)});
        if (shared() % 2 == 0) break;
      }
    }
    const auto post = [&](bool dawdling) {
      for (const auto& messages : calls) {
        if (dawdling && own() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 200));
        batch(rank.comm, messages, rank.stream).wait(rank.stream);
      }
    };
    const Work all = rank.prepare([&] { post(GetParam().mode != Mode::graph); });
    for (int round = 0; round < rounds(40); ++round) {
      mail.load(static_cast<unsigned>(round));
      rank.meet();
      rank.run_alone(all);
      mail.check();
    }
  });
}

TEST_P(TwoRanks, DeliversWhatASenderLeftBehind) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<int>(20'000);
    rank.fill(array, 3 - rank.me);
    if (rank.me == 0) {
      send(rank.comm, array, 1, 0, rank.stream);
      rank.comm.close();
    }
    rank.meet();
    if (rank.me == 0) return;
    std::this_thread::sleep_for(30ms);
    rank.run_alone([&] { recv(rank.comm, array, 0, 0, rank.stream); });
    EXPECT_THAT(rank.read(array), testing::Each(3));
    expect_error<PeerLost>([&] { rank.run_alone([&] { recv(rank.comm, array, 0, 0, rank.stream); }); },
                           {"rank 0 left", "recv(20000 int32 from rank 0, tag 0), message 2"});
  });
}

}  // namespace
}  // namespace peerheap::test
