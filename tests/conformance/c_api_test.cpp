// Each operation of the C API passes its arguments on. unit/c_api_test.cpp has joining and errors.
#include "c_api.hpp"

#include "capi/handles.hpp"
#include "conformance/harness.hpp"
#include "join_group.hpp"

namespace peerheap::test {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;

/// A rank as a C program has it.
struct RankInC {
  explicit RankInC(Rank& test_rank) : rank(test_rank), handle{join_group(rank.comm, 0)}, stream(rank.stream.cuda()) {
    if (!rank.comm.gpu()) {
      EXPECT_TRUE(succeeds(peerheap_cpu_stream_create(&stream)));
    }
  }
  RankInC(const RankInC&) = delete;
  RankInC& operator=(const RankInC&) = delete;
  ~RankInC() { peerheap_cpu_stream_destroy(stream); }

  template <class T = int>
  std::span<T> array(const std::vector<T>& values) {
    const auto made = rank.ordinary<T>(values.size());
    rank.processor.write(made.data(), values);
    return made;
  }

  void run(const std::function<peerheap_status()>& call) {
    rank.run([&] { EXPECT_TRUE(succeeds(call())); });
    EXPECT_TRUE(succeeds(peerheap_comm_synchronize(comm, stream)));
  }

  Rank& rank;
  peerheap_comm handle;
  peerheap_comm* comm = &handle;
  peerheap_stream stream;
};

TEST_P(ThreeRanks, DispatchesAndCombinesInC) {
  on_ranks([](Rank& rank) {
    RankInC c(rank);
    const peerheap_expert_options layer{3, 2, 1, 2, PEERHEAP_FLOAT32, PEERHEAP_PACKED, 0, 0, false, 0};
    peerheap_experts* experts = nullptr;
    peerheap_experts_info info{};
    ASSERT_TRUE(succeeds(peerheap_experts_create(c.comm, &layer, &experts)));
    ASSERT_TRUE(succeeds(peerheap_experts_get_info(experts, &info)));
    EXPECT_EQ(std::tuple(info.first_expert, info.local_experts, info.rows), std::tuple(rank.me, 1, 12));

    const auto x = c.array<float>({static_cast<float>(rank.me + 1)});
    const auto ids = c.array({0, rank.next});
    const auto weights = c.array<float>({10, 100});
    const auto y = c.array<float>({0});
    const auto tokens = rank.ordinary<float>(info.rows);
    const auto counts = c.array({0, 0});
    const peerheap_routed routed{tokens.data(), counts.data(), &counts[1], rank.ordinary<int>(info.route_size).data(),
                                 nullptr};
    c.run(
        [&] { return peerheap_experts_dispatch(experts, x.data(), ids.data(), 1, &routed, PEERHEAP_WHOLE, c.stream); });
    const auto expected = rank.me == 0 ? std::vector<float>{1, 2, 3, 3} : std::vector{static_cast<float>(rank.me)};
    EXPECT_THAT(rank.read(counts), testing::Each(expected.size()));
    EXPECT_EQ(rank.read(tokens.first(expected.size())), expected);
    const auto combine = [&](peerheap_half half) {
      return peerheap_experts_combine(experts, routed.route, tokens.data(), weights.data(), y.data(), 1, half,
                                      c.stream);
    };
    expect_failure(combine(3), PEERHEAP_INVALID_ARGUMENT, "half");
    c.run([&] { return combine(PEERHEAP_BEGIN), combine(PEERHEAP_END); });
    EXPECT_THAT(rank.read(y), ElementsAre(110 * (rank.me + 1)));
    peerheap_experts_destroy(experts);
  });
}

TEST_P(ThreeRanks, ReducesAndBroadcastsInC) {
  on_ranks([](Rank& rank) {
    RankInC c(rank);
    const auto input = c.array({rank.me + 1, 10 - rank.me});
    peerheap_buffer* buffer = nullptr;
    ASSERT_TRUE(succeeds(peerheap_buffer_create(c.comm, 2 * sizeof(int), &buffer)));
    const std::span output(static_cast<int*>(peerheap_buffer_data(buffer)), peerheap_buffer_size(buffer) / sizeof(int));

    const peerheap_collective_options forced{PEERHEAP_TWO_SHOT, 1, PEERHEAP_ORDER_BY_RANK};
    c.run([&] {
      return peerheap_all_reduce(c.comm, input.data(), output.data(), 2, PEERHEAP_INT32, PEERHEAP_PRODUCT, c.stream,
                                 &forced);
    });
    EXPECT_THAT(rank.read(output), ElementsAre(6, 720));

    int* at_root = rank.me == 1 ? output.data() : nullptr;
    c.run([&] {
      return peerheap_reduce(c.comm, input.data(), at_root, 2, PEERHEAP_INT32, PEERHEAP_MIN, 1, c.stream, nullptr);
    });
    c.run([&] { return peerheap_barrier(c.comm, c.stream); });
    void* roots = nullptr;
    ASSERT_TRUE(succeeds(peerheap_buffer_peer(buffer, 1, &roots)));
    EXPECT_THAT(rank.processor.read(static_cast<int*>(roots), 2), ElementsAre(1, 8));

    c.run([&] { return peerheap_broadcast(c.comm, input.data(), 2, PEERHEAP_INT32, 2, c.stream, nullptr); });
    EXPECT_THAT(rank.read(input), ElementsAre(3, 8));
    peerheap_buffer_destroy(buffer);
  });
}

TEST_P(ThreeRanks, GathersScattersAndExchangesInC) {
  on_ranks([](Rank& rank) {
    RankInC c(rank);
    const int me = rank.me;
    const auto input = c.array({me, 10 + me, 20 + me, 30 + me, 40 + me, 50 + me});
    const auto output = rank.ordinary<int>(6);
    const auto expect = [&](std::vector<int> values, const std::function<peerheap_status(const int*, int*)>& call) {
      rank.fill(output, -1);
      c.run([&] { return call(input.data(), output.data()); });
      values.resize(output.size(), -1);
      EXPECT_THAT(rank.read(output), ElementsAreArray(values));
    };
    constexpr peerheap_dtype type = PEERHEAP_INT32;
    const std::array<std::size_t, 3> counts{1, 0, 3};
    const auto mine = [&](const std::array<std::vector<int>, 3>& each) { return each.at(static_cast<unsigned>(me)); };

    expect({0, 10, 1, 11, 2, 12},
           [&](const int* in, int* out) { return peerheap_all_gather(c.comm, in, out, 2, type, c.stream, nullptr); });
    expect({0, 2, 12, 22}, [&](const int* in, int* out) {
      return peerheap_all_gather_v(c.comm, in, out, counts.data(), type, c.stream, nullptr);
    });
    expect({2 + (20 * me), 12 + (20 * me)}, [&](const int* in, int* out) {
      return peerheap_reduce_scatter(c.comm, in, out, 2, type, PEERHEAP_MAX, c.stream, nullptr);
    });
    expect(mine({{{1}, {}, {11, 21, 31}}}), [&](const int* in, int* out) {
      return peerheap_reduce_scatter_v(c.comm, in, out, counts.data(), type, PEERHEAP_AVERAGE, c.stream, nullptr);
    });
    expect({10 * me, (10 * me) + 1, (10 * me) + 2},
           [&](const int* in, int* out) { return peerheap_all_to_all(c.comm, in, out, 1, type, c.stream, nullptr); });

    const auto received = rank.ordinary<std::int64_t>(3);
    const peerheap_splits splits{c.array<std::int64_t>({1, 0, 1}).data(), received.data(), 2};
    expect(mine({{{0, 10, 1, 11, 2, 12}, {}, {20, 30, 21, 31, 22, 32}}}), [&](const int* in, int* out) {
      return peerheap_all_to_all_with_splits(c.comm, in, 4, out, 6, type, &splits, c.stream, nullptr);
    });
    EXPECT_THAT(rank.read(received), testing::Each(me == 1 ? 0 : 1));
  });
}

TEST_P(ThreeRanks, SendsAndReceivesInC) {
  on_ranks([](Rank& rank) {
    RankInC c(rank);
    constexpr peerheap_dtype type = PEERHEAP_INT32;
    const auto sent = c.array({rank.me, 7});
    const auto inbox = c.array({-1, -1, -1});
    EXPECT_TRUE(succeeds(peerheap_connect(c.comm, rank.next)));
    c.run([&] {
      EXPECT_TRUE(succeeds(peerheap_send(c.comm, sent.data(), 1, type, rank.next, 5, c.stream)));
      return peerheap_recv(c.comm, inbox.data(), 1, type, rank.previous, 5, c.stream);
    });
    EXPECT_THAT(rank.read(inbox), ElementsAre(rank.previous, -1, -1));

    std::array<peerheap_request*, 3> requests{};
    auto& [receive, send, both] = requests;
    c.run([&] {
      EXPECT_TRUE(succeeds(peerheap_irecv(c.comm, &inbox[1], 2, type, rank.next, 6, c.stream, &receive)));
      EXPECT_TRUE(succeeds(peerheap_isend(c.comm, sent.data(), 2, type, rank.previous, 6, c.stream, &send)));
      EXPECT_TRUE(succeeds(peerheap_request_wait(send, c.stream)));
      return peerheap_request_wait(receive, c.stream);
    });
    EXPECT_THAT(rank.read(inbox), ElementsAre(rank.previous, rank.next, 7));

    const auto length = rank.ordinary<std::int64_t>(1);
    const std::array<peerheap_message, 2> messages{
        {{PEERHEAP_SEND, &sent[1], 1, type, rank.next, 8, false, false, nullptr},
         {PEERHEAP_RECV, inbox.data(), 3, type, PEERHEAP_ANY_SOURCE, 8, false, true, length.data()}}};
    EXPECT_TRUE(succeeds(peerheap_batch(c.comm, messages.data(), messages.size(), c.stream, &both)));
    EXPECT_TRUE(succeeds(peerheap_comm_synchronize_all(c.comm)));
    std::size_t elements = 0;
    int source = -1;
    bool done = false;
    EXPECT_TRUE(succeeds(peerheap_request_length(both, 1, &elements)));
    EXPECT_TRUE(succeeds(peerheap_request_source(both, 1, &source)));
    EXPECT_TRUE(succeeds(peerheap_request_done(both, &done)));
    EXPECT_EQ(std::tuple(elements, source, done, rank.read(length)[0]), std::tuple(1U, rank.previous, true, 1));
    EXPECT_THAT(rank.read(inbox), ElementsAre(7, rank.next, 7));
    std::ranges::for_each(requests, peerheap_request_destroy);
  });
}

TEST_P(ThreeRanks, ExchangesHalosInC) {
  on_ranks([](Rank& rank) {
    RankInC c(rank);
    const std::array<std::size_t, 2> shape{3, 1};
    const std::array<std::size_t, 2> every_other{2, 1};
    const std::array<peerheap_field_layout, 2> layouts{
        {{PEERHEAP_INT32, shape.data(), every_other.data(), 0}, {PEERHEAP_FLOAT32, shape.data(), nullptr, 8}}};
    const std::array<peerheap_halo_axis, 2> axes{{{3, 1, PEERHEAP_PERIODIC}, {}}};
    peerheap_halo* halo = nullptr;
    ASSERT_TRUE(succeeds(peerheap_halo_create(c.comm, layouts.data(), 2, axes.data(), 2, nullptr, &halo)));
    const auto strided = c.array({-1, -2, rank.me, -2, -1});
    const auto pairs = c.array<float>({-1, -1, 0.5F, 4, -1, -1});
    const std::array<peerheap_field, 2> fields{{{strided.data(), strided.size()}, {pairs.data(), pairs.size()}}};

    c.run([&] { return peerheap_halo_exchange(halo, fields.data(), c.stream); });
    EXPECT_THAT(rank.read(strided), ElementsAre(rank.previous, -2, rank.me, -2, rank.next));
    c.run([&] { return peerheap_halo_reverse(halo, fields.data(), c.stream); });
    EXPECT_THAT(rank.read(pairs), ElementsAre(0, 0, 1.5F, 12, 0, 0));
    c.run([&] {
      EXPECT_TRUE(succeeds(peerheap_halo_begin(halo, fields.data(), c.stream)));
      return peerheap_halo_end(halo, fields.data(), c.stream);
    });
    EXPECT_THAT(rank.read(strided), ElementsAre(3 * rank.previous, -2, 3 * rank.me, -2, 3 * rank.next));

    const std::array<peerheap_field, 2> too_short{fields[0], {pairs.data(), 5}};
    expect_failure(peerheap_halo_exchange(halo, too_short.data(), c.stream), PEERHEAP_INVALID_ARGUMENT,
                   "has 5 elements");
    peerheap_halo_destroy(halo);
  });
}

}  // namespace
}  // namespace peerheap::test
