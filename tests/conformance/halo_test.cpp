// What a halo exchange gives. Its errors are in halo_fault_test.cpp.
#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include "conformance/halo_harness.hpp"

namespace peerheap::test {
namespace {

TEST_P(Anywhere, FillsKnownHalos) {
  on_ranks([](Rank& rank) {
    const auto field = rank.ordinary<int>(4);
    for (const Boundary boundary : {Boundary::keep, Boundary::zero, Boundary::periodic}) {
      Halo halo(rank.comm, {{DataType::int32, {4}}}, {{rank.size, 1, boundary}});
      rank.processor.write(field.data(), std::vector{-1, (10 * rank.me) + 1, (10 * rank.me) + 2, -1});
      rank.run([&] { halo.exchange(field, rank.stream); });

      const bool wraps = boundary == Boundary::periodic;
      const int beyond = boundary == Boundary::zero ? 0 : -1;
      EXPECT_THAT(rank.read(field),
                  testing::ElementsAre(rank.me > 0 || wraps ? (10 * rank.previous) + 2 : beyond, (10 * rank.me) + 1,
                                       (10 * rank.me) + 2, rank.next > 0 || wraps ? (10 * rank.next) + 1 : beyond));
    }
  });
}

/// Draws the same on every rank.
class RandomPlan {
 public:
  RandomPlan(Rank& rank, int seed) : random_(static_cast<std::uint64_t>(seed)), axes(1 + below(halo_axis_limit)) {
    for (int left = rank.size, factor = 2; left > 1;) {
      if (left % factor == 0) {
        axes[below(axes.size())].ranks *= factor;
        left /= factor;
      } else {
        ++factor;
      }
    }
    for (HaloAxis& axis : axes) {
      axis.width = below(axes.size() > 3 ? 2 : 4);
      axis.boundary = static_cast<Boundary>(below(3));
    }
    if (std::ranges::count(axes, 0U, &HaloAxis::width) == std::ssize(axes)) axes.front().width = 1;
    options = {
        .corners = below(2) == 0, .algorithm = halo_algorithms.at(below(2)), .max_blocks = static_cast<int>(below(4))};
    for (std::size_t count = 1 + below(3); count > 0; --count) add_field(rank);
  }

  [[nodiscard]] std::vector<ArrayRef> arrays() const {
    std::vector<ArrayRef> all;
    all.reserve(fields.size());
    for (const TestField& field : fields) all.push_back(field.array());
    return all;
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }

  Lengths random_order() {
    Lengths order(axes.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

  void add_field(Rank& rank) {
    const auto type = static_cast<DataType>(below(7));
    const std::size_t element = size_of(type) * (below(3) == 0 ? 1 + below(5) : 1);
    const std::size_t longest = std::array<std::size_t, 5>{40, 40, 9, 4, 3}.at(axes.size() - 1);
    std::vector<Lengths> by_place;  // so the split is uneven
    for (const HaloAxis& axis : axes) {
      Lengths& lengths = by_place.emplace_back(static_cast<std::size_t>(axis.ranks));
      for (std::size_t& length : lengths)
        length = (3 * axis.width) + below(longest) + (axis.width == 0 && below(8) != 0 ? 1 : 0);
    }
    const Lengths common_order = random_order();
    std::vector<FieldLayout> all;
    for (int each = 0; each < rank.size; ++each) {
      Lengths shape(axes.size());
      auto rest = static_cast<std::size_t>(each);
      for (std::size_t axis = axes.size(); axis-- > 0; rest /= by_place[axis].size())
        shape[axis] = by_place[axis][rest % by_place[axis].size()];
      const Lengths order = below(4) == 0 ? random_order() : common_order;
      all.push_back(laid_out(type, shape, order, below(3) == 0 ? below(5) : 0, element));
    }
    const bool symmetric = below(2) == 0;
    const std::size_t offset = below(2) == 0 ? 0 : (below(16) * static_cast<std::size_t>(rank.me + 1)) % 16;
    layouts.push_back(fields.emplace_back(rank, all, axes, options.corners, symmetric, offset).layout);
  }

  std::mt19937_64 random_;

 public:
  std::vector<HaloAxis> axes;
  HaloOptions options;
  std::vector<FieldLayout> layouts;
  std::deque<TestField> fields;
};

TEST_P(Anywhere, ExchangesAndReversesAnyLayout) {
  on_ranks([](Rank& rank) {
    const int plans = rank.size > 8 ? 1 : 30;
    for (int seed = 0; seed < plans; ++seed) {
      SCOPED_TRACE(text("seed ", (100 * rank.size) + seed));
      RandomPlan plan(rank, (100 * rank.size) + seed);
      Halo halo(rank.comm, plan.layouts, plan.axes, plan.options);
      rank.run([&] { halo.exchange(plan.arrays(), rank.stream); });
      for (TestField& field : plan.fields) {
        EXPECT_TRUE(field.is_exchanged());
        field.fill(1);
      }
      if (std::ranges::count(plan.layouts, DataType::byte, &FieldLayout::type) != 0 || rank.size > 8) continue;
      rank.run([&] { halo.reverse(plan.arrays(), rank.stream); });
      for (TestField& field : plan.fields) EXPECT_TRUE(field.is_reversed());
    }
  });
}

// A call picks its kernel by its arrays' addresses too, so neighbours may run different ones.
TEST_P(ThreeRanks, ExchangesWithOnePlanAtEveryAlignment) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{}, {3, 1, Boundary::periodic}, {}};
    const FieldLayout layout = laid_out(DataType::byte, {5, 4, 208}, {0, 1, 2});
    Halo halo(rank.comm, {layout, layout}, axes, {.algorithm = Algorithm::push});
    for (int turn = 0; turn < 5; ++turn) {
      TestField aligned(rank, {layout}, axes);
      TestField shifted(rank, {layout}, axes, false, false, (1U << ((turn + rank.me) % 5)) % 16);
      const std::vector arrays{aligned.array(), shifted.array()};
      rank.run([&] { halo.exchange(arrays, rank.stream); });
      EXPECT_TRUE(aligned.is_exchanged());
      EXPECT_TRUE(shifted.is_exchanged());
      aligned.fill(1);
      shifted.fill(2);
      rank.run([&] {
        halo.begin(arrays, rank.stream);
        halo.end(arrays, rank.stream);
      });
      EXPECT_TRUE(aligned.is_exchanged());
      EXPECT_TRUE(shifted.is_exchanged());
    }
  });
}

TEST_P(ThreeRanks, ExchangesLargeFacesOfImagesInEachLayout) {
  on_ranks([](Rank& rank) {
    for (const Lengths& order : {Lengths{0, 1, 2, 3}, Lengths{0, 2, 3, 1}}) {
      for (const std::size_t split : {2U, 3U}) {
        std::vector<HaloAxis> axes(4);
        axes[split] = {3, 1, Boundary::zero};
        Lengths shape{2, 40, 264, 264};
        shape[split] = 4;
        TestField field(rank, {laid_out(DataType::bfloat16, shape, order)}, axes);
        for (const Algorithm algorithm : halo_algorithms) {
          Halo halo(rank.comm, {field.layout}, axes, {.algorithm = algorithm});
          field.fill(1);
          rank.run([&] { halo.exchange(field.array(), rank.stream); });
          EXPECT_TRUE(field.is_exchanged());
          field.fill(2);
          rank.run([&] { halo.reverse(field.array(), rank.stream); });
          EXPECT_TRUE(field.is_reversed());
        }
      }
    }
  });
}

TEST_P(FewAnywhere, MixesHaloPlansInAnyOrderWithLateRanks) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{rank.size, 1, Boundary::periodic}, {}};
    const auto sum = rank.ordinary<int>(100);
    std::deque<TestField> fields;
    std::vector<Halo> halos;
    std::vector<Work> calls;
    for (const std::size_t columns : {1U, 33U, 700U, 5U}) {
      fields.emplace_back(rank, std::vector{laid_out(DataType::int32, {3, columns}, {0, 1})}, axes);
      halos.emplace_back(rank.comm, std::vector{fields.back().layout}, axes,
                         HaloOptions{.algorithm = halo_algorithms.at(halos.size() % 2)});
    }
    calls.reserve(2 * halos.size());
    for (std::size_t i = 0; i < 2 * halos.size(); ++i) {
      calls.push_back(rank.prepare([&, i] {
        i % 2 == 0 ? halos[i / 2].exchange(fields[i / 2].array(), rank.stream)
                   : halos[i / 2].reverse(fields[i / 2].array(), rank.stream);
        if (i % 3 == 0) all_reduce(rank.comm, sum, sum, rank.stream);
      }));
    }
    rank.fill(sum, 0);
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): all ranks must draw the same
    for (int round = 0; round < rounds(400); ++round) {
      const std::size_t call = random() % calls.size();
      fields[call / 2].fill(static_cast<std::uint64_t>(round));
      if (round % 7 == rank.me) std::this_thread::sleep_for(300us);
      rank.run_alone(calls[call]);
      ASSERT_TRUE(call % 2 == 0 ? fields[call / 2].is_exchanged() : fields[call / 2].is_reversed())
          << "round " << round;
    }
  });
}

// Values travel round the ring, one rank a step, so one stale step anywhere shows at the end. Nothing waits in between.
TEST_P(FewAnywhere, NeverReadsAStaleHaloAcrossALapOfItsFlags) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t columns = 300;
    const auto field = rank.comm.allocate<std::int64_t>(3 * columns);
    const int steps = rounds(2000, 100'000);
    for (const Algorithm algorithm : halo_algorithms) {
      Halo halo(rank.comm, {{DataType::int64, {3, columns}}}, {{rank.size, 1, Boundary::periodic}, {}},
                {.algorithm = algorithm});
      rank.skip_to((std::uint64_t{1} << 32) - 3, halo);
      rank.fill(field, std::int64_t{rank.me});
      const Work step = rank.prepare([&] {
        halo.exchange(field, rank.stream);
        put(rank.comm, field.slice(columns, columns), field.slice(0, columns), rank.me, rank.stream);
      });
      rank.meet();
      for (int i = 0; i < steps; ++i) {
        if (i % 97 == rank.me) std::this_thread::sleep_for(1ms);
        step();
      }
      rank.comm.synchronize(rank.stream);
      EXPECT_THAT(rank.read(field.slice(columns, columns)),
                  testing::Each((rank.me + rank.size - (steps % rank.size)) % rank.size));
    }
  });
}

TEST_P(ThreeRanks, BeginsWithoutWaitingAndLetsOtherWorkComeBeforeTheEnd) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{3, 2, Boundary::periodic}, {1, 1, Boundary::zero}};
    const auto sum = rank.ordinary<int>(10);
    TestField first(rank, {laid_out(DataType::float32, {7, 50}, {0, 1})}, axes);
    TestField second(rank, {laid_out(DataType::float16, {9, 31}, {1, 0})}, axes);
    Halo one(rank.comm, {first.layout}, axes, {.algorithm = Algorithm::push});
    Halo two(rank.comm, {second.layout}, axes, {.algorithm = Algorithm::one_shot});
    const StreamRef other = rank.processor.new_stream();
    rank.fill(sum, 1);

    for (int turn = 0; turn < 2; ++turn) {  // one rank after another, and rank 2 not at all
      if (rank.me == turn) {
        one.begin(first.array(), other);
        two.begin(second.array(), rank.stream);
        rank.comm.synchronize();
        EXPECT_TRUE(first.is_untouched());
      }
      rank.meet();
    }
    rank.run_alone([&] {
      all_reduce(rank.comm, sum, sum, rank.stream);
      rank.me == 2 ? two.exchange(second.array(), rank.stream) : two.end(second.array(), rank.stream);
      rank.me == 2 ? one.exchange(first.array(), rank.stream) : one.end(first.array(), rank.stream);
    });
    EXPECT_TRUE(first.is_exchanged());
    EXPECT_TRUE(second.is_exchanged());
    EXPECT_THAT(rank.read(sum), testing::Each(3));
  });
}

TEST_P(FewAnywhere, ExchangesWithinASubgroupAndOutlivesItsPlan) {
  on_ranks([](Rank& rank) {
    Communicator pair = rank.comm.split(rank.me / 2).value();  // NOLINT(bugprone-unchecked-optional-access)
    const StreamRef held = rank.processor.new_stream();
    const auto field = rank.ordinary<int>(3);
    rank.fill(field, rank.me);
    std::optional<Halo> halo(std::in_place, pair, std::vector<FieldLayout>{{DataType::int32, {3}}},
                             std::vector<HaloAxis>{{pair.size(), 1, Boundary::periodic}});
    rank.meet();
    wait_signal(pair, pair.rank(), 0, held);
    halo->exchange(field, held);
    halo.reset();
    signal(pair, pair.rank(), 0, rank.stream);
    pair.synchronize(held);
    const int partner = std::min(rank.me ^ 1, rank.size - 1);
    EXPECT_THAT(rank.read(field), testing::ElementsAre(partner, rank.me, partner));
  });
}

}  // namespace
}  // namespace peerheap::test
