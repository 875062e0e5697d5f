#include "conformance/expert_harness.hpp"
#include "ops/experts/plan.hpp"

namespace peerheap::test {
namespace {

void check_layer(Rank& rank, ExpertLayer& layer, const Routing& routing, bool in_halves = false) {
  const ExpertReference reference(layer.options, routing, routing.front().size());
  layer.load(reference);
  const auto halves = [&](const auto& arrays) {
    layer.plan.begin(arrays, rank.stream);
    layer.plan.end(arrays, rank.stream);
  };
  rank.run([&] { in_halves ? halves(layer.there) : layer.plan.dispatch(layer.there, rank.stream); });
  layer.expect_dispatched(reference);
  layer.negate_odd_experts();
  rank.run([&] { in_halves ? halves(layer.back) : layer.plan.combine(layer.back, rank.stream); });
  EXPECT_TRUE(same_values(layer.options.type, reference.combined(rank.me, /*odd_ones_negate=*/true), layer.output()));
}

TEST_P(Anywhere, DispatchesAndCombinesAnyRouting) {
  on_ranks([](Rank& rank) {
    using enum DataType;
    const std::size_t most = rank.size > 8 ? 2 : 70;
    const std::vector<std::pair<ExpertOptions, std::size_t>> cases{
        {{(2 * rank.size) + 1, 3, 520, most, bfloat16}, 0},
        {{std::max(rank.size - 1, 1), 2, 77, most, float16}, 2},  // the last rank has no expert
        {{7 * rank.size, 11, 12, most, float32, ExpertLayout::packed, 0, 4}, 0},
        {{rank.size + 2, 2, 264, most, bfloat16, ExpertLayout::padded, 2 * most * static_cast<unsigned>(rank.size), 2},
         0}};
    for (const auto& [shape, offset] : cases) {
      SCOPED_TRACE(text(shape.num_experts, " experts of width ", shape.hidden));
      ExpertLayer layer(rank, shape, offset);
      check_layer(rank, layer, any_routing(rank, shape, [&](std::size_t r) { return most - (r * 29 % most); }));
      check_layer(rank, layer, any_routing(rank, shape, [](std::size_t r) { return (r + 1) % 3; }), rank.me % 2 == 0);
      check_layer(rank, layer, any_routing(rank, shape, [](std::size_t /*r*/) { return 0; }));
      Routing to_one = any_routing(rank, shape, [&](std::size_t /*r*/) { return most; });
      for (auto& ids : to_one) std::ranges::fill(ids, shape.num_experts - 1);
      check_layer(rank, layer, to_one, /*in_halves=*/true);
    }
  });
}

TEST_P(FewPeers, DispatchesPrefillSizesAndTheMostExperts) {
  on_ranks([](Rank& rank) {
    const std::size_t tokens = GetParam().on_gpu ? 8192 : 600;
    ExpertLayer prefill(rank, {.num_experts = 64, .top_k = 8, .hidden = 16, .max_tokens = tokens});
    check_layer(rank, prefill, any_routing(rank, prefill.options, [&](std::size_t r) { return tokens - (r * 70); }));
    ExpertLayer widest(
        rank, {.num_experts = expert_limit, .top_k = top_k_limit, .hidden = 1536, .max_tokens = 9, .max_blocks = 1});
    check_layer(rank, widest, any_routing(rank, widest.options, [](std::size_t r) { return 9 - r; }));
  });
}

TEST_P(FewAnywhere, ReplaysDispatchAndCombineWithNewRouting) {
  on_ranks([](Rank& rank) {
    ExpertLayer layer(rank, {.num_experts = 9, .top_k = 2, .hidden = 1024, .max_tokens = 12});
    const auto reference_for = [&](std::uint64_t seed) {
      return ExpertReference(
          layer.options, any_routing(rank, layer.options, [](std::size_t r) { return 12 - (r * 5 % 12); }, seed), seed);
    };
    layer.load(reference_for(0));
    // Three rounds, so that replays start on both halves of the inbox.
    const Work layers = rank.prepare([&] {
      layer.plan.dispatch(layer.there, rank.stream);
      layer.plan.begin(layer.there, rank.stream);
      barrier(rank.comm, rank.stream);
      layer.plan.end(layer.there, rank.stream);
      layer.plan.combine(layer.back, rank.stream);
    });
    for (int round = 0; round < rounds(12); ++round) {
      const ExpertReference reference = reference_for(static_cast<unsigned>(round));
      layer.load(reference);
      if (round % rank.size == rank.me) std::this_thread::sleep_for(2ms);
      rank.run_alone(layers);
      layer.expect_dispatched(reference);
      ASSERT_TRUE(same_values(layer.options.type, reference.combined(rank.me), layer.output()));
    }
  });
}

TEST_P(TwoRanks, DispatchesAcrossALapOfItsFlags) {
  on_ranks([](Rank& rank) {
    ExpertLayer layer(rank, {.num_experts = 4, .top_k = 2, .hidden = 8, .max_tokens = 3});
    const auto rounds = detail::plan_of(layer.plan).rounds();
    rank.fill(rounds, std::uint64_t{0xFFFF'FFFD});
    rank.meet();
    for (std::uint64_t seed = 0; seed < 4; ++seed)
      check_layer(rank, layer, any_routing(rank, layer.options, [](std::size_t /*r*/) { return 3; }, seed));
  });
}

TEST_P(TwoRanks, StatesTheMemoryOfAPlanForExperts) {
  on_ranks([](Rank& rank) {
    ExpertLayer layer(rank,
                      {.num_experts = 16, .top_k = 8, .hidden = 4096, .max_tokens = 64, .type = DataType::float32});
    // Each half of the inbox has room for the rows that come back, and this rank's own tokens have a slot.
    const std::size_t token_bytes = layer.options.hidden * sizeof(float) * layer.options.max_tokens;
    EXPECT_THAT(layer.plan.workspace_bytes() / token_bytes, testing::Eq((2 * 8) + 1));
    EXPECT_EQ(std::pair(layer.plan.first_expert(), layer.plan.local_experts()), std::pair(8 * rank.me, 8));
    EXPECT_EQ(layer.plan.rows(), 2 * 64 * 8);
  });
}

}  // namespace
}  // namespace peerheap::test
