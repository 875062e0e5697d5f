#include "base/os/wait.hpp"
#include "conformance/expert_harness.hpp"

namespace peerheap::test {
namespace {

constexpr ExpertOptions small_layer{
    .num_experts = 6, .top_k = 2, .hidden = 40, .max_tokens = 5, .type = DataType::float32};

Routing full_routing(const Rank& rank) {
  return any_routing(rank, small_layer, [](std::size_t /*r*/) { return small_layer.max_tokens; });
}

/// Whether the call was queued, which it is not if the failure is known by then.
template <class Kind>
bool expect_failed_call(Rank& rank, const Work& call, std::initializer_list<std::string> phrases) {
  const StreamRef stream = rank.stream;
  bool queued = false;
  const Work prepared = rank.prepare(call);
  rank.meet();
  expect_error<Kind>(
      [&] {
        prepared();
        queued = true;
        rank.comm.synchronize(stream);
        os::poll_for(10s, [&] { return rank.comm.check(), false; });  // this rank's own part may have gone well
      },
      phrases);
  rank.meet();
  return queued;
}

TEST_P(FewAnywhere, NamesTheRankAndTokenOfAnExpertThatIsOutOfRange) {
  for (const int id : {6, -2}) {
    on_ranks([&](Rank& rank) {
      ExpertLayer layer(rank, small_layer);
      Routing routing = full_routing(rank);
      routing[1][7] = id;
      layer.load({small_layer, routing, 0});
      const bool queued = expect_failed_call<Error>(rank, [&] { layer.plan.dispatch(layer.there, rank.stream); },
                                                    {text("token 3 of rank 1 names expert ", id)});
      const Bytes rows = layer.rows();  // which checks the bytes around them
      if (!queued && rank.me != 1) return;
      EXPECT_THAT(support::to_doubles(small_layer.type, rows), testing::Each(IsNan()));
      EXPECT_THAT(layer.numbers(layer.there.routed.offsets), testing::Each(0));
    });
  }
}

TEST_P(FewPeers, NamesARankThatWouldGetMoreRowsThanItsCapacity) {
  for (const ExpertLayout layout : {ExpertLayout::packed, ExpertLayout::padded}) {
    on_ranks([&](Rank& rank) {
      ExpertOptions tight = small_layer;
      tight.layout = layout;
      tight.capacity = (10 * static_cast<std::size_t>(rank.size)) - 1;
      ExpertLayer layer(rank, tight);
      layer.load({tight, Routing(static_cast<std::size_t>(rank.size), ExpertReference::Ids(10, 0)), 0});
      expect_failed_call<InvalidArgument>(rank, [&] { layer.plan.dispatch(layer.there, rank.stream); },
                                          {text("rank 0 would receive ", tight.capacity + 1, " rows")});
      (void)layer.rows();
    });
  }
}

TEST_P(FewPeers, TellsEveryRankOfOneThatCombinesWhileTheyDispatch) {
#if defined(__SANITIZE_THREAD__)
  if (GetParam().ranks > 2)
    GTEST_SKIP() << "both kinds of call write the same bytes of a third rank, which nobody reads";
#endif
  on_ranks([](Rank& rank) {
    ExpertLayer layer(rank, small_layer);
    layer.load({small_layer, full_routing(rank), 0});
    rank.run([&] { layer.plan.dispatch(layer.there, rank.stream); });
    expect_failed_call<Mismatch>(rank,
                                 [&] {
                                   rank.me == 1 ? layer.plan.combine(layer.back, rank.stream)
                                                : layer.plan.dispatch(layer.there, rank.stream);
                                 },
                                 {"experts.dispatch(plan 1)", "experts.combine(plan 1)"});
    (void)layer.rows();
    (void)layer.output();
  });
}

TEST_P(TwoRanks, RefusesARouteThatIsNotOfTheSameDispatch) {
  for (const bool is_garbage : {false, true}) {
    on_ranks([&](Rank& rank) {
      ExpertLayer layer(rank, small_layer);
      layer.load({small_layer, full_routing(rank), 0});
      const ArrayRef route = layer.there.routed.route;
      rank.run([&] { layer.plan.dispatch(layer.there, rank.stream); });
      auto first = layer.numbers(route);
      rank.run([&] { layer.plan.dispatch(layer.there, rank.stream); });
      if (is_garbage) std::ranges::fill(first, 0x7ABC'DEF0);
      if (rank.me == 1) rank.processor.write(route.data(), first);
      expect_failed_call<InvalidArgument>(
          rank, [&] { layer.plan.combine(layer.back, rank.stream); },
          {is_garbage ? "rank 1 was given a route that is not from" : "routes of different dispatches"});
      (void)layer.output();
    });
  }
}

TEST_P(TwoRanks, NamesARankThatIsLateForACombine) {
  options.timeout = GetParam().on_gpu ? 1s : 300ms;
  on_ranks([](Rank& rank) {
    ExpertLayer layer(rank, small_layer);
    layer.load({small_layer, full_routing(rank), 0});
    rank.run([&] { layer.plan.dispatch(layer.there, rank.stream); });
    if (rank.me == 0) {
      expect_error<Timeout>([&] { rank.run_alone([&] { layer.plan.combine(layer.back, rank.stream); }); },
                            {"waiting for rank 1 in experts.combine(plan 1), collective 2"});
      EXPECT_THAT(support::to_doubles(small_layer.type, layer.output()), testing::Each(IsNan()));
    }
    rank.meet();
  });
}

TEST_P(TwoRanks, RefusesBadExpertPlansAndCallsAndGoesOn) {
  on_ranks([](Rank& rank) {
    ExpertOptions odd = small_layer;
    odd.top_k += rank.me;
    expect_error<Mismatch>([&] { Experts(rank.comm, odd); }, {"top_k=2", "top_k=3"});
    odd.top_k = rank.me * 2;
    expect_error<InvalidArgument>([&] { Experts(rank.comm, odd); }, {"rank 0", "top_k is 0"});
    odd = small_layer;
    odd.fp8 = true;
    expect_error<InvalidArgument>([&] { Experts(rank.comm, odd); }, {"multiple of 128"});

    ExpertLayer layer(rank, small_layer);
    const ExpertReference reference(small_layer, full_routing(rank), 0);
    layer.load(reference);
    const auto refuses = [&](const std::function<void(DispatchArrays&)>& spoil, const std::string& phrase) {
      DispatchArrays arrays = layer.there;
      spoil(arrays);
      expect_error<InvalidArgument>([&] { layer.plan.dispatch(arrays, rank.stream); }, {phrase});
    };
    refuses([&](auto& it) { it.input = rank.ordinary<float>(240); },
            text("rank ", rank.me, " has 6 tokens and max_tokens is 5"));
    refuses([&](auto& it) { it.input = rank.ordinary<float>(41); }, "not whole rows of 40");
    refuses([&](auto& it) { it.expert_ids = rank.ordinary<int>(9); }, "must have 10 of int32");
    refuses([&](auto& it) { it.routed.counts = it.routed.offsets; }, "offsets overlaps counts");
    expect_error<InvalidArgument>([&] { layer.plan.end(layer.there, rank.stream); }, {"has not begun"});
    layer.plan.begin(layer.there, rank.stream);
    expect_error<InvalidArgument>([&] { layer.plan.combine(layer.back, rank.stream); }, {"needs its end first"});
    expect_error<InvalidArgument>([&] { layer.plan.end(layer.back, rank.stream); },
                                  {"not the call that the plan has begun"});
    rank.run_alone([&] { layer.plan.end(layer.there, rank.stream); });
    layer.expect_dispatched(reference);
  });
}

}  // namespace
}  // namespace peerheap::test
