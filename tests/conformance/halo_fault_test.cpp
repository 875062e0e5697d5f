// Halo plans and calls that are wrong, and ranks that disagree or are late.
#include <cmath>

#include "conformance/halo_harness.hpp"

namespace peerheap::test {
namespace {

constexpr DataType f32 = DataType::float32;

TEST_P(ThreeRanks, RefusesAHaloPlanOnAllRanksAndNamesTheAxis) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{3, 2}, {1, 1}};
    const FieldLayout good{f32, {6, 8}};
    // Rank 1 asks for what is given, and the others for a good plan.
    const auto plan = [&](const std::vector<FieldLayout>& fields, const std::vector<HaloAxis>& odd_axes,
                          HaloOptions odd_options = {}) {
      return
          [=, &rank] { rank.me == 1 ? Halo(rank.comm, fields, odd_axes, odd_options) : Halo(rank.comm, {good}, axes); };
    };
    const auto refused = [](const Work& call, const char* phrase) {
      EXPECT_EQ(expect_error<InvalidArgument>(call, {"halo failed on rank 1", phrase}).rank(), 1);
    };
    refused(plan({{f32, {5, 8}}}, axes), "on axis 0 the halo is 2 wide, and so wider than the interior");
    refused(plan({good}, {{3, SIZE_MAX}, {}}), "wider than the interior");
    refused(plan({good}, {{2, 2}, {2, 1}}), "the grid (2, 2) has places for 4 ranks, and the communicator has 3");
    refused(plan({good}, {{-3, 2}, {-1, 1}}), "axis 0 is split over -3 ranks");
    refused(plan({good}, {{3, 2}}), "has shape (6, 8), and the grid has 1 axes");
    refused(plan({good}, std::vector<HaloAxis>(6)), "1 to 5 axes");
    refused(plan({}, axes), "1 to 16 fields");
    refused(plan({good, {f32, {6, 8}, {7, 1}}}, axes),
            "field 1 has shape (6, 8) and strides (7, 1), so its elements may overlap");
    refused(plan({{f32, {6, 8}, {1}}}, axes), "strides (1,)");
    refused(plan({{f32, {6, 8}, {SIZE_MAX, 1}}}, axes), "over the limit");
    refused(plan({{f32, {6, 8}, {}, 6}}, axes), "no whole number of float32");
    refused(plan({good}, axes, {.algorithm = Algorithm::two_shot}), "it has no algorithm two_shot");

    expect_error<Mismatch>(plan({{f32, {6, 9}}}, axes),
                           {"ranks 0 and 1 are neighbours along axis 0", "differ on axis 1", "(6, 8) and (6, 9)"});
    expect_error<Mismatch>(plan({good}, {{3, 1}, {1, 1}}),
                           {"axis 0 over 3 ranks with width 2", "rank 1 for axis 0 over 3 ranks with width 1"});
    expect_error<Mismatch>(plan({good}, {{3, 2}, {1, 1, Boundary::periodic}}), {"axis 1", "boundary periodic"});
    expect_error<Mismatch>(plan({{DataType::int32, {6, 8}}}, axes), {"float32", "int32"});
    expect_error<Mismatch>(plan({good, good}, axes), {"1 fields", "2 fields"});
    expect_error<Mismatch>(plan({good}, axes, {.corners = true}), {"no corners"});
    expect_error<InvalidArgument>([&] { Halo(rank.comm, {{f32, {6, mib * 1024}}}, axes); },
                                  {"a face of", "must stay below"});
    plan({{f32, {11, 8}, {1, 12}}}, axes)();
  });
}

TEST_P(ThreeRanks, RefusesAFieldThatDoesNotFitItsPlan) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{3, 1, Boundary::zero}};
    TestField u(rank, {laid_out(f32, {10}, {0})}, axes);
    TestField v(rank, {laid_out(DataType::byte, {10}, {0})}, axes);
    Communicator comm = rank.comm.split(0).value();  // NOLINT(bugprone-unchecked-optional-access)
    Halo halo(comm, {u.layout, v.layout}, axes);
    const auto refuses = [&](void (Halo::*call)(const HaloFields&, StreamRef), const HaloFields& fields,
                             const char* phrase) {
      expect_error<InvalidArgument>([&] { (halo.*call)(fields, rank.stream); }, {phrase});
    };
    const HaloFields both{u.array(), v.array()};
    refuses(&Halo::exchange, u.array(), "halo.exchange: the plan has 2 fields, and the call 1");
    refuses(&Halo::exchange, {v.array(), u.array()},
            "field 0 has 10 elements of byte, and its layout needs 10 of float32");
    refuses(&Halo::begin, {u.array(), {v.array().data(), 9, DataType::byte}}, "field 1 has 9 elements");
    refuses(&Halo::begin, {u.array(), {nullptr, 10, DataType::byte}}, "field 1 is a null pointer");
    refuses(&Halo::begin, {u.array(), {u.array().data(), 10, DataType::byte}}, "field 1 is the same array as field 0");
    refuses(&Halo::reverse, both, "field 1 must be float16");
    refuses(&Halo::end, both, "has not begun");
    halo.begin(both, rank.stream);
    refuses(&Halo::begin, both, "needs its end first");
    refuses(&Halo::exchange, both, "needs its end first");
    EXPECT_TRUE(u.is_untouched());
    halo.end(both, rank.stream);
    EXPECT_TRUE(u.is_exchanged());
    EXPECT_TRUE(v.is_exchanged());

    rank.meet();
    comm.close();
    refuses(&Halo::exchange, both, "the communicator is closed");
    const Halo moved = std::move(halo);
    refuses(&Halo::exchange, both, "moved from");
  });
}

TEST_P(OnGpu, KeepsBothHalvesOfAnExchangeInOneCapture) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{2, 1, Boundary::periodic}};
    TestField field(rank, {laid_out(f32, {10}, {0})}, axes);
    Halo halo(rank.comm, {field.layout}, axes);
    (void)rank.processor.capture([&] { halo.begin(field.array(), rank.stream); });
    expect_error<InvalidArgument>([&] { halo.end(field.array(), rank.stream); }, {"both begin and end, or neither"});
    rank.meet();
    rank.run([&] { halo.exchange(field.array(), rank.stream); });
    EXPECT_TRUE(field.is_exchanged());
  });
}

/// Rank 1 makes another call than the others, who exchange with the first of two equal plans.
void expect_mismatch(Rank& rank, Algorithm algorithm, const std::function<void(Halo&, Halo&, ArrayRef)>& odd,
                     const char* phrase) {
  const std::vector<HaloAxis> axes{{rank.size, 1, Boundary::periodic}, {}};
  TestField field(rank, {laid_out(f32, {5, 700}, {0, 1})}, axes);
  Halo first(rank.comm, {field.layout}, axes, {.algorithm = algorithm});
  Halo second(rank.comm, {field.layout}, axes, {.algorithm = algorithm});
  const Bytes before = field.take();
  const Work enqueue = rank.prepare([&] {
    rank.me == 1 ? odd(first, second, field.array()) : first.exchange(field.array(), rank.stream);
    if (rank.me > 2) barrier(rank.comm, rank.stream);  // it is no neighbour of rank 1, so its exchange may succeed
  });
  rank.meet();
  expect_error<Mismatch>([&] { rank.run_alone(enqueue); }, {"collective 1", "halo.exchange(plan 1)", phrase});
  const Bytes after = field.take();
  const std::size_t row = 700 * sizeof(float);
  EXPECT_TRUE(std::equal(&before[2 * row], &before[3 * row], &after[2 * row]));
}

TEST_P(FewPeers, ReportsAnExchangeWithAnotherPlan) {
  on_ranks([](Rank& rank) {
    expect_mismatch(
        rank, Algorithm::push, [&](Halo&, Halo& second, ArrayRef field) { second.exchange(field, rank.stream); },
        "halo.exchange(plan 2)");
  });
}

TEST_P(ThreeRanks, ReportsAnExchangeAgainstItsReverse) {
  on_ranks([](Rank& rank) {
    expect_mismatch(
        rank, Algorithm::one_shot, [&](Halo& first, Halo&, ArrayRef field) { first.reverse(field, rank.stream); },
        "halo.reverse(plan 1)");
  });
}

TEST_P(ThreeRanks, ReportsAnExchangeAgainstABarrier) {
  on_ranks([](Rank& rank) {
    expect_mismatch(
        rank, Algorithm::push, [&](Halo&, Halo&, ArrayRef) { barrier(rank.comm, rank.stream); }, "barrier()");
  });
}

TEST_P(ThreeRanks, TimesOutOnALateNeighbourAndFillsTheHalosWithNan) {
  options.timeout = 1s;
  on_ranks([](Rank& rank) {
    const std::vector<FieldLayout> layouts{{f32, {5, 2}}, {DataType::int32, {5, 2}}};
    const std::vector<HaloAxis> axes{{3, 1, Boundary::periodic}, {}};
    const auto u = rank.ordinary<float>(10);
    const auto v = rank.ordinary<float>(10);
    const auto integers = rank.ordinary<int>(10);
    Halo failing(rank.comm, {layouts[0]}, axes, {.algorithm = Algorithm::one_shot});
    Halo later(rank.comm, layouts, axes, {.algorithm = Algorithm::push});
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    for (const auto array : {u, v}) rank.fill(array, 1.0F);
    rank.fill(integers, 1);
    const Work enqueue = rank.prepare([&] {
      failing.exchange(u, stream);
      later.reverse({v, integers}, stream);
    });
    if (rank.me != 1) {
      enqueue();
      expect_error<Timeout>([&] { rank.comm.synchronize(stream); },
                            {"waiting for rank 1 in halo.exchange(plan 1), collective 1"});
      const auto nan = testing::IsNan();
      EXPECT_THAT(rank.read(u), testing::ElementsAre(nan, nan, 1, 1, 1, 1, 1, 1, nan, nan));
      EXPECT_THAT(rank.read(v.subspan(2, 6)), testing::ElementsAre(nan, nan, 1, 1, nan, nan));
      EXPECT_THAT(rank.read(integers), testing::Each(1));
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace peerheap::test
