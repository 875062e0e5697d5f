// An all-reduce gives the reference's bits for any type, count, alignment, memory and algorithm.
#include <bit>
#include <complex>
#include <cstring>
#include <limits>

#include "base/algorithms.hpp"
#include "base/data_types.hpp"
#include "conformance/harness.hpp"
#include "ops/all_reduce/plan.hpp"

namespace peerheap::test {
namespace {

constexpr std::array ops{ReduceOp::sum, ReduceOp::average, ReduceOp::min, ReduceOp::max, ReduceOp::product};

struct ReductionCase {
  DataType type = DataType::float32;
  std::size_t count = 0;
  AllReduceOptions options{};
  bool symmetric_input = false;
  bool symmetric_output = false;
  bool in_place = false;
  std::size_t input_offset = 0;
  std::size_t output_offset = 0;
};

class Checker {
 public:
  Checker(Rank& rank, std::size_t bytes)
      : rank_(rank),
        inputs_{{{rank, bytes, false}, {rank, bytes, true}}},
        outputs_{{{rank, bytes, false}, {rank, bytes, true}}} {}

  void check(const ReductionCase& c) { check(c, Sample::make(c.type, c.options.op, c.count, rank_.comm, ++seed_)); }

  void check(const ReductionCase& c, const Sample& sample) {
    SCOPED_TRACE(text(to_string(c.options.op), " of ", c.count, ' ', to_string(c.type), " by ",
                      to_string(c.options.algorithm), ", symmetric ", c.symmetric_input, c.symmetric_output,
                      ", in place ", c.in_place, ", offsets ", c.input_offset, ' ', c.output_offset));
    Arena& inputs = inputs_.at(c.symmetric_input ? 1 : 0);
    Arena& outputs = c.in_place ? inputs : outputs_.at(c.symmetric_output ? 1 : 0);
    std::byte* input = inputs.place(sample.input, c.input_offset);
    std::byte* output =
        c.in_place ? input : outputs.place(Bytes(sample.input.size(), std::byte{0x5A}), c.output_offset);
    rank_.run(
        [&] { all_reduce(rank_.comm, {input, c.count, c.type}, {output, c.count, c.type}, rank_.stream, c.options); });
    EXPECT_TRUE(same_values(c.type, sample.expected, outputs.take()));
    EXPECT_TRUE(c.in_place || inputs.take() == sample.input) << "the input was changed";
  }

  /// Each kernel that keeps the order, and where the order cannot show, the ring too.
  void check_all_ways(ReductionCase c, const std::optional<Sample>& sample = {}) {
    for (const Algorithm algorithm : values_of<Algorithm>()) {
      c.options.order = order_of(algorithm);
      const bool is_exact = !is_floating(c.type) || c.options.op == ReduceOp::min || c.options.op == ReduceOp::max;
      if (c.options.order == ReduceOrder::any && !is_exact) continue;
      c.symmetric_input = c.symmetric_output = algorithm == Algorithm::automatic;
      c.options.algorithm = c.symmetric_input ? Algorithm::two_shot : algorithm;
      sample ? check(c, *sample) : check(c);
      c.symmetric_input = true;  // which peers then read where it is
      if (algorithm == Algorithm::one_shot) sample ? check(c, *sample) : check(c);
    }
  }

 private:
  Rank& rank_;
  std::array<Arena, 2> inputs_;
  std::array<Arena, 2> outputs_;
  std::uint64_t seed_ = 0;
};

/// The sample in which each rank holds `values`, turned by a distance of its own.
template <class T>
Sample rotations(const Rank& rank, DataType type, ReduceOp op, const std::vector<T>& values, std::size_t turn) {
  std::vector<Bytes> inputs;
  for (std::size_t peer = 0; peer < static_cast<std::size_t>(rank.size); ++peer) {
    std::vector<T> turned(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) turned[i] = values[(i + (peer * turn)) % values.size()];
    const auto bytes = std::as_bytes(std::span(turned));
    inputs.emplace_back(bytes.begin(), bytes.end());
  }
  return {inputs[static_cast<std::size_t>(rank.me)], support::reduce_like(rank.comm, type, op, inputs)};
}

/// Slice k starts at rank k + 1, and is rounded at each hop.
Sample round_the_ring(const Rank& rank, DataType type, ReduceOp op, std::size_t count) {
  const auto ranks = static_cast<std::size_t>(rank.size);
  const std::size_t bytes = count * size_of(type);
  const std::size_t slice = round_up(divide_up(bytes, ranks), 128);
  std::vector<Bytes> inputs;
  inputs.reserve(ranks);
  for (std::size_t peer = 0; peer < ranks; ++peer) inputs.push_back(Sample::alone(type, count, count + peer).input);
  Bytes expected;
  for (std::size_t k = 0; k * slice < bytes; ++k) {
    const auto of = [&](std::size_t peer) {
      return part_of(inputs[peer % ranks], k * slice, std::min(slice, bytes - (k * slice)));
    };
    Bytes total = of(k + 1);
    for (std::size_t hop = 2; hop <= ranks; ++hop)
      total = support::reduce_in_order(type, op, std::array{total, of(k + hop)}, hop == ranks ? ranks : 1);
    append(expected, total);
  }
  return {inputs[static_cast<std::size_t>(rank.me)], expected};
}

TEST_P(Conformance, GivesAllRanksTheRingsOwnBits) {
  options.workspace_bytes = mib;
  on_ranks([](Rank& rank) {
    Checker checker(rank, 2 * mib);
    const auto check = [&](ReductionCase c, ReduceOp op) {
      c.options = {op, ReduceOrder::any, Algorithm::ring};
      checker.check(c, round_the_ring(rank, c.type, op, c.count));
    };
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::average}) {
      check({.type = DataType::bfloat16, .count = 4099, .input_offset = 2, .output_offset = 6}, op);
      check({.type = DataType::float64, .count = 3, .in_place = true}, op);
    }
    check({.count = 0}, ReduceOp::sum);
    check({.count = rank.size > 8 ? 70'001U : 400'009U, .symmetric_input = true, .in_place = true}, ReduceOp::sum);
  });
}

TEST_P(TwoRanks, RefusesTheRingUnlessAnyOrderIsAllowed) {
  on_ranks([](Rank& rank) {
    const auto array = rank.ordinary<float>(8);
    expect_error<InvalidArgument>(
        [&] { all_reduce(rank.comm, array, array, rank.stream, {.algorithm = Algorithm::ring}); },
        {"order must be any"});
    expect_error<InvalidArgument>([&] { broadcast(rank.comm, array, 0, rank.stream, {Algorithm::ring}); },
                                  {"no algorithm ring"});
  });
}

TEST_P(Anywhere, ReducesEveryTypeWithEveryOperation) {
  on_ranks([](Rank& rank) {
    Checker checker(rank, 32 * kib);
    for (const DataType type : rank.size > 8 ? basic_types() : reducible_types()) {
      for (const ReduceOp op : ops) {
        if (has_op(type, op)) checker.check_all_ways({.type = type, .count = 1031, .options = {.op = op}});
      }
    }
  });
}

TEST_P(Anywhere, ReducesOddCounts) {
  on_ranks([](Rank& rank) {
    Checker checker(rank, 512 * kib);
    for (const std::size_t count :
         std::array<std::size_t, 7>{0, 1, 3, 127, 129, 4099, rank.size > 8 ? 9001U : 70'001U}) {
      checker.check_all_ways({.type = DataType::bfloat16, .count = count});
      checker.check_all_ways({.type = DataType::float32, .count = count, .in_place = true});
    }
  });
}

TEST_P(Conformance, ReducesOnBothSidesOfEachChangeOfPlan) {
  on_ranks([](Rank& rank) {
    const std::size_t most = rank.size > 8 ? 16 * kib : 256 * kib;
    Checker checker(rank, most * sizeof(float));
    const auto buffer = rank.comm.allocate<float>(most);
    for (const auto array : {buffer.slice(0, most), rank.ordinary<float>(most)}) {
      const bool symmetric = array.data() == buffer.data();
      const auto algorithm = [&](std::size_t count) {
        return plan_all_reduce(rank.comm, array.first(count), array.first(count)).algorithm;
      };
      for (std::size_t low = 1; algorithm(low) != algorithm(most);) {
        std::size_t high = most;
        while (high - low > 1) (algorithm((low + high) / 2) == algorithm(low) ? low : high) = (low + high) / 2;
        for (const std::size_t count : {low, high, std::min(high + 1, most)}) {
          checker.check({.count = count, .symmetric_input = symmetric, .symmetric_output = symmetric});
        }
        low = high;
      }
      checker.check({.count = most, .symmetric_input = symmetric, .symmetric_output = symmetric});
    }
  });
}

TEST_P(Anywhere, ReducesAtAnyAlignmentBetweenAnyMemory) {
  on_ranks([](Rank& rank) {
    Checker checker(rank, 32 * kib);
    for (const std::size_t offset : {1U, 2U, 4U, 8U, 16U}) {
      const std::size_t own = offset * static_cast<std::size_t>(1 + (rank.me % 3));
      for (const Algorithm algorithm : algorithms_of(Operation::all_reduce)) {
        const AllReduceOptions how{.algorithm = algorithm};
        checker.check(
            {.type = DataType::bfloat16, .count = 3001, .options = how, .input_offset = own, .output_offset = offset});
        checker.check(
            {.type = DataType::float64, .count = 1001, .options = how, .in_place = true, .input_offset = own});
        checker.check({.count = 2003,
                       .options = how,
                       .symmetric_input = true,
                       .symmetric_output = true,
                       .input_offset = offset,
                       .output_offset = 32});
        checker.check({.count = 2003, .options = how, .symmetric_input = offset < 4, .symmetric_output = offset >= 4});
      }
    }
  });
}

TEST_P(Anywhere, TakesNoValueForASentinel) {
  on_ranks([](Rank& rank) {
    std::vector<std::uint16_t> patterns(rank.size > 8 ? 1 << 10 : 1 << 16);
    for (std::size_t i = 0; i < patterns.size(); ++i)
      patterns[i] = static_cast<std::uint16_t>(i * ((1 << 16) / patterns.size()));
    using Limits = std::numeric_limits<float>;
    const std::vector<float> specials{-0.0F,
                                      0.0F,
                                      Limits::denorm_min(),
                                      -Limits::denorm_min(),
                                      1.0F,
                                      Limits::max(),
                                      Limits::infinity(),
                                      -Limits::infinity(),
                                      Limits::quiet_NaN(),
                                      -2.0F,
                                      std::bit_cast<float>(0xFFFFFFFF)};
    Checker checker(rank, 128 * kib);
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max}) {
      for (const DataType type : {DataType::float16, DataType::bfloat16}) {
        checker.check_all_ways({.type = type, .count = patterns.size(), .options = {.op = op}},
                               rotations(rank, type, op, patterns, 257));
      }
      for (const std::size_t turn : {0U, 1U}) {
        checker.check_all_ways({.count = specials.size(), .options = {.op = op}},
                               rotations(rank, DataType::float32, op, specials, turn));
      }
    }
  });
}

TEST_P(WithPeers, GivesKnownAnswers) {
  on_ranks([](Rank& rank) {
    const auto reduce = [&]<class T>(ReduceOp op, T mine) {
      const auto array = rank.ordinary<T>(1);
      rank.fill(array, mine);
      rank.run([&] { all_reduce(rank.comm, array, array, rank.stream, {.op = op}); });
      return rank.read(array).front();
    };
    EXPECT_EQ(reduce(ReduceOp::sum, rank.me + 1), rank.size * (rank.size + 1) / 2);
    EXPECT_EQ(reduce(ReduceOp::average, rank.me == 0 ? -(rank.size + 1) : 0), -1);
    EXPECT_EQ(reduce(ReduceOp::product, rank.me < 2 ? 3.0 : 1.0), 9.0);
    EXPECT_TRUE(std::signbit(reduce(ReduceOp::sum, -0.0F)));
    EXPECT_EQ(reduce(ReduceOp::sum, static_cast<std::uint8_t>(rank.me < 2 ? 200 : 0)), 144);
    EXPECT_EQ(reduce(ReduceOp::min, static_cast<std::int8_t>(rank.me == 1 ? -128 : 127)), -128);
    EXPECT_EQ(reduce(ReduceOp::max, rank.me == 1 ? UINT64_MAX : 1), UINT64_MAX);
    EXPECT_EQ(reduce(ReduceOp::product, static_cast<std::uint16_t>(rank.me < 2 ? 0xFFFF : 1)), 1);
    EXPECT_EQ(reduce(ReduceOp::sum, Float8E4M3{0x7E}).bits, 0x7E);  // 448, which is the largest
    EXPECT_EQ(reduce(ReduceOp::average, std::complex(2.0, -3.0)), std::complex(2.0, -3.0));
    expect_error<InvalidArgument>([&] { reduce(ReduceOp::max, std::complex(1.0F)); }, {"only sum and average"});
    expect_error<InvalidArgument>([&] { reduce(ReduceOp::sum, 'c'); }, {"input must be"});
    EXPECT_TRUE(std::signbit(reduce(ReduceOp::min, rank.me == 1 ? -0.0F : 0.0F)));
    EXPECT_FALSE(std::signbit(reduce(ReduceOp::max, rank.me == 1 ? 0.0F : -0.0F)));
    EXPECT_TRUE(std::isnan(reduce(ReduceOp::max, rank.me == 0 ? NAN : 1.0F)));
    // 256 + 1 + 1 is 258 in fp32, and 256 if each step is rounded to bf16.
    const std::uint16_t addend = rank.me < 3 ? 0x3F80 : 0;
    EXPECT_EQ(reduce(ReduceOp::sum, BFloat16{rank.me == 0 ? std::uint16_t{0x4380} : addend}).bits,
              rank.size == 2 ? 0x4380 : 0x4381);
  });
}

TEST_P(Anywhere, SendsLargeMessagesThroughASmallWorkspaceInPieces) {
  options.workspace_bytes = mib;
  on_ranks([](Rank& rank) {
    const auto small = rank.ordinary<int>(5);
    const Work replay = rank.prepare([&] { all_reduce(rank.comm, small, small, rank.stream); });
    const std::size_t count = rank.size > 8 ? 70'001 : 300'007;
    Checker checker(rank, count * sizeof(float));
    const auto large = rank.ordinary<float>(count);
    for (const Algorithm algorithm : algorithms_of(Operation::all_reduce)) {
      const std::size_t launches = plan_all_reduce(rank.comm, large, large, {.algorithm = algorithm}).launches;
      EXPECT_TRUE(launches > 1 || algorithm == Algorithm::pipelined);
      checker.check({.count = count, .options = {.algorithm = algorithm}, .in_place = true});
      rank.fill(small, 2);
      replay();
      EXPECT_THAT(rank.read(small), testing::Each(2 * rank.size));
    }
  });
}

TEST_P(WithPeers, KeepsToTheCapOnBlocksAndDoesNotStageLargeSymmetricBuffers) {
  on_ranks([](Rank& rank) {
    const std::size_t count = rank.size > 8 ? 20'011 : 200'003;
    Checker checker(rank, count * sizeof(float));
    const auto large = rank.comm.allocate<float>(rank.size > 8 ? 256 * kib : 4 * mib);
    EXPECT_FALSE(plan_all_reduce(rank.comm, large, large).staged);
    EXPECT_LE(plan_all_reduce(rank.comm, large, large).blocks, 32);
    for (const int cap : {1, 3, rank.comm.gpu() ? 1000 : 2}) {
      const AllReduceOptions how{.max_blocks = cap};
      EXPECT_LE(plan_all_reduce(rank.comm, large, large, how).blocks, cap);
      checker.check_all_ways({.count = count, .options = how});
    }
  });
}

TEST_P(FewPeers, ReducesTenMillionOddElements) {
  if (GetParam().ranks != 3 && (GetParam().ranks != 8 || GetParam().mode != Mode::eager))
    GTEST_SKIP() << "it takes long";
  on_ranks([](Rank& rank) {
    constexpr std::size_t count = 10'556'587;
    Arena arena(rank, count * sizeof(float), /*symmetric=*/GetParam().mode == Mode::eager);
    const Sample sample = Sample::make(DataType::float32, ReduceOp::sum, count, rank.comm, 1);
    const ArrayRef array(arena.place(sample.input), count, DataType::float32);
    rank.run([&] { all_reduce(rank.comm, array, array, rank.stream); });
    EXPECT_TRUE(same_values(DataType::float32, sample.expected, arena.take()));
  });
}

TEST_P(ThreeRanks, GivesARowTheSameBitsInAnyBatch) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t width = 5120;
    const Sample row = Sample::make(DataType::bfloat16, ReduceOp::sum, width, rank.comm, 7);
    const auto batch = rank.comm.allocate<BFloat16>(2048 * width);
    rank.processor.enqueue_fill(batch.data(), 0, batch.size() * sizeof(BFloat16));
    for (const std::size_t rows : {1U, 7U, 64U, 1664U, 2048U}) {
      BFloat16* place = batch.data() + (rows * 2 / 3 * width);
      rank.processor.write(place, row.input);
      rank.run([&] { all_reduce(rank.comm, batch.slice(0, rows * width), batch.slice(0, rows * width), rank.stream); });
      EXPECT_EQ(rank.processor.read(reinterpret_cast<std::byte*>(place), row.expected.size()), row.expected) << rows;
    }
  });
}

TEST_P(OnGpu, ReducesMoreThanTwoToTheThirtyFirstElements) {
  on_ranks([](Rank& rank) {
    constexpr std::size_t count = (std::size_t{1} << 31) + 5;
    // Pinning this much would take long, so only GPU memory is tried as a symmetric buffer.
    const bool symmetric = GetParam().memory == Memory::cuda && GetParam().mode == Mode::eager;
    const auto buffer = rank.comm.allocate<BFloat16>(symmetric ? count + 1 : 0);
    BFloat16* data = symmetric ? buffer.data() : rank.ordinary<BFloat16>(count + 1).data();
    rank.processor.enqueue_fill(data, 0x40, (count + 1) * sizeof(BFloat16));  // 3.0
    rank.processor.write(data + count - 2, std::vector<BFloat16>{{0x3F80}});  // 1.0
    rank.run([&] { all_reduce(rank.comm, {data, count}, {data, count}, rank.stream); });
    const auto* bits = reinterpret_cast<const std::uint16_t*>(data);
    for (const std::size_t at : {std::size_t{0}, (count / 2) - 500, count - 1002}) {
      EXPECT_THAT(rank.processor.read(bits + at, 1000), testing::Each(0x40C0)) << at;
    }
    EXPECT_THAT(rank.processor.read(bits + count - 2, 3), testing::ElementsAre(0x4000, 0x40C0, 0x4040));
  });
}

}  // namespace
}  // namespace peerheap::test
