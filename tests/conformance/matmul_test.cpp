// The matmuls that overlap with a gather or a reduce-scatter. Their inputs are small integers, so products are exact.
#include <numeric>
#include <thread>

#include "conformance/harness.hpp"

namespace peerheap::test {
namespace {

using support::from_doubles;
using Values = std::vector<double>;

Values small_integers(std::size_t count, std::uint64_t seed) {
  Values values(count);
  for (double& value : values) {
    seed = (seed * 6364136223846793005U) + 1442695040888963407U;
    value = static_cast<double>((seed >> 33) % 5) - 2;
  }
  return values;
}

Values times(const Values& left, const Values& weight, std::size_t rows, std::size_t depth, std::size_t columns,
             WeightLayout layout) {
  Values product(rows * columns);
  for (std::size_t i = 0; i < product.size(); ++i) {
    for (std::size_t k = 0, j = i % columns; k < depth; ++k)
      product[i] += left[(i / columns * depth) + k] *
                    weight[layout == WeightLayout::depth_by_columns ? (k * columns) + j : (j * depth) + k];
  }
  return product;
}

struct MatmulCase {
  DataType type;
  std::size_t batch;
  std::size_t rows;
  std::size_t depth;
  std::size_t columns;
  std::size_t chunk_rows = 0;
  std::vector<std::size_t> shard_rows{};
  bool symmetric = false;

  [[nodiscard]] MatmulShape shape() const { return {rows, depth, batch, shard_rows}; }

  /// A rank's rows of a [batch, rows, width] array.
  template <class T>
  [[nodiscard]] std::vector<T> shard_of(const std::vector<T>& whole, const Rank& rank) const {
    const auto ranks = static_cast<std::size_t>(rank.size);
    std::vector<std::size_t> sizes = shard_rows;
    for (std::size_t i = sizes.size(); i < ranks; ++i) sizes.push_back((rows + ranks - 1 - i) / ranks);
    const std::size_t first = std::accumulate(sizes.begin(), sizes.begin() + rank.me, std::size_t{0});
    std::vector<T> shard;
    for (std::size_t i = 0; i < whole.size(); ++i) {
      if ((i / (whole.size() / (batch * rows)) % rows) - first < sizes[static_cast<std::size_t>(rank.me)])
        shard.push_back(whole[i]);
    }
    return shard;
  }
};

class Matmuls {
 public:
  Matmuls(Rank& rank, std::size_t bytes) : rank_(rank), wholes_(rank, bytes), inputs_(rank, bytes, false) {
    for (int i = 0; i < 2; ++i) {
      weights_.emplace_back(rank, bytes, false);
      outputs_.emplace_back(rank, bytes, false);
    }
  }

  /// Two weights, one in each layout. Ranks differ in the width of the second.
  void gather(const MatmulCase& c) {
    const auto trace = start("all_gather_matmul", c);
    const Values whole = small_integers(c.batch * c.rows * c.depth, seed_);
    const ArrayRef shard = place(inputs_, c, c.shard_of(whole, rank_));
    const ArrayRef gathered = place(wholes_[c.symmetric], c, Values(whole.size(), 9));
    std::vector<MatmulProduct> products;
    std::vector<Values> expected;
    for (const WeightLayout layout : {WeightLayout::depth_by_columns, WeightLayout::columns_by_depth}) {
      const std::size_t i = products.size();
      const std::size_t columns = c.columns + (i * static_cast<std::size_t>(rank_.me % 2));
      const Values weight = small_integers(c.depth * columns, seed_ + 100 + i + static_cast<unsigned>(rank_.me));
      expected.push_back(times(whole, weight, c.batch * c.rows, c.depth, columns, layout));
      products.push_back(
          {place(weights_[i], c, weight), place(outputs_[i], c, Values(expected[i].size(), 9)), columns, layout});
    }
    run([&] { all_gather_matmul(rank_.comm, shard, gathered, products, c.shape(), rank_.stream, {c.chunk_rows}); });
    EXPECT_EQ(support::to_doubles(c.type, wholes_[c.symmetric].take()), whole);
    for (std::size_t i = 0; i < products.size(); ++i)
      expect_rounded(c.type, from_doubles(c.type, expected[i]), outputs_[i].take());
  }

  /// Ranks differ in their depth.
  void scatter(MatmulCase c, ReduceOp op = ReduceOp::sum) {
    const auto trace = start("matmul_reduce_scatter", c);
    const auto layout = seed_ % 4 < 2 ? WeightLayout::depth_by_columns : WeightLayout::columns_by_depth;
    const auto operands = [&, depth = c.depth](int rank) {
      const std::size_t own = depth * static_cast<std::size_t>(1 + (rank % 2));
      const std::uint64_t seed = (seed_ * 1000) + static_cast<unsigned>(rank);
      return std::tuple(own, small_integers(c.batch * c.rows * own, seed), small_integers(own * c.columns, seed + 100));
    };
    std::vector<Bytes> partials;
    for (int rank = 0; rank < rank_.size; ++rank) {
      const auto [depth, left, weight] = operands(rank);
      partials.push_back(
          from_doubles(c.type, c.shard_of(times(left, weight, c.batch * c.rows, depth, c.columns, layout), rank_)));
    }
    const auto [depth, left, weight] = operands(rank_.me);
    c.depth = depth;
    const ArrayRef input = place(inputs_, c, left);
    const ArrayRef partial = place(wholes_[c.symmetric], c, Values(c.batch * c.rows * c.columns, 9));
    const MatmulProduct product{place(weights_[0], c, weight),
                                place(outputs_[0], c, Values(partials[0].size() / size_of(c.type), 9)), c.columns,
                                layout};
    run([&] {
      matmul_reduce_scatter(rank_.comm, input, partial, product, c.shape(), rank_.stream, {op, c.chunk_rows});
    });
    expect_rounded(c.type, support::reduce_like(rank_.comm, c.type, op, partials), outputs_[0].take());
    wholes_[c.symmetric].take();
  }

  void both(const MatmulCase& c) {
    gather(c);
    scatter(c);
  }

 private:
  testing::ScopedTrace start(const char* operation, const MatmulCase& c) {
    ++seed_;
    return {__FILE__, __LINE__,
            text(operation, " of [", c.batch, ", ", c.rows, ", ", c.depth, "] by ", c.columns, " columns in ",
                 to_string(c.type), ", chunks of ", c.chunk_rows, ", symmetric ", c.symmetric)};
  }

  /// Threads on one GPU that need different kernels must all have loaded theirs before any waits.
  void run(const Work& work) {
    (void)rank_.processor.capture(work);
    rank_.meet();
    rank_.run(work);
  }

  static ArrayRef place(Arena& arena, const MatmulCase& c, const Values& values) {
    return {arena.place(from_doubles(c.type, values)), values.size(), c.type};
  }

  /// The sign of a zero is cuBLASLt's to choose.
  static void expect_rounded(DataType type, const Bytes& expected, const Bytes& actual) {
    EXPECT_TRUE(support::to_doubles(type, expected) == support::to_doubles(type, actual));
  }

  Rank& rank_;
  Arenas wholes_;
  Arena inputs_;
  std::vector<Arena> weights_;
  std::vector<Arena> outputs_;
  std::uint64_t seed_ = 0;
};

TEST_P(Anywhere, MultipliesWhatItGathersAndScattersWhatItMultiplies) {
  if (lacks_work_queues()) GTEST_SKIP() << "so many ranks on one GPU must be processes";
  on_ranks([](Rank& rank) {
    Matmuls matmuls(rank, 128 * kib);
    const auto ranks = static_cast<std::size_t>(rank.size);
    for (const std::size_t chunk_rows : {0U, 3U}) {
      matmuls.both({DataType::bfloat16, 1, (4 * ranks) + 1, 8, 8, chunk_rows});
      if (rank.size > 8) continue;
      for (const DataType type : {DataType::float16, DataType::bfloat16, DataType::float32}) {
        matmuls.both({type, 1, 8 * ranks, 32, 16, chunk_rows, {}, true});
        matmuls.both({type, 5, ranks + 2, 7, 5, chunk_rows});
      }
      std::vector<std::size_t> uneven(ranks, 2);
      uneven.front() = 0;
      uneven.back() = 9;
      for (const std::size_t batch : {1U, 3U})
        matmuls.both({DataType::float16, batch, std::accumulate(uneven.begin(), uneven.end(), std::size_t{0}), 16, 8,
                      chunk_rows, uneven});
      matmuls.both({DataType::float32, 1, 1, 4, 4, chunk_rows});
      matmuls.both({DataType::float32, 2, 0, 4, 4, chunk_rows});
      matmuls.both({DataType::float32, 2, 9, 0, 4, chunk_rows});
      matmuls.both({DataType::float32, 1, 9, 4, 0, chunk_rows});
      matmuls.scatter({DataType::bfloat16, 1, 19, 8, 8, chunk_rows}, ReduceOp::average);
    }
  });
}

// Each communicator has new streams for its copies, and all ranks come to their first at once.
TEST_P(FewPeers, MakesItsFirstCopiesOnAllRanksAtOnce) {
  if (lacks_work_queues()) GTEST_SKIP() << "so many ranks on one GPU must be processes";
  const int lives = GetParam().on_gpu && GetParam().mode == Mode::eager && ranks_here() > 1 ? 40 : 1;
  for (int life = 0; life < lives && !HasFailure(); ++life) {
    on_ranks([](Rank& rank) {
      Matmuls(rank, 16 * kib).gather({DataType::float32, 5, 2 * static_cast<std::size_t>(rank.size), 7, 5});
    });
  }
}

TEST_P(ThreeRanks, OverlapsChunksLargerThanTheWorkspace) {
  options.workspace_bytes = mib;
  on_ranks([](Rank& rank) {
    Matmuls matmuls(rank, 4 * mib);
    matmuls.both({DataType::float32, 2, 3, 4, 4, SIZE_MAX});
    matmuls.gather({DataType::float32, 1, 1601, 512, 2, 300});
    matmuls.gather({DataType::float32, 7, 200, 512, 2});
    matmuls.scatter({DataType::float32, 1, 801, 2, 511, 150});
    matmuls.scatter({DataType::float32, 7, 50, 2, 511});
    matmuls.scatter({DataType::float32, 2, 4, 1, 40'000});  // one row is more than a slot
  });
}

TEST_P(ThreeRanks, GathersChunksSoLargeThatTheFirstIsStagedInTwoParts) {
  options.workspace_bytes = 16 * mib;
  on_ranks([](Rank& rank) {
    Matmuls matmuls(rank, 8 * mib);
    matmuls.gather({DataType::float32, 1, 2403, 511, 2, 600, {1200, 3, 1200}});
    matmuls.gather({DataType::float32, 3, 601, 511, 2, 700});
  });
}

TEST_P(FewAnywhere, ReplaysALayerBetweenOtherCollectives) {
  if (lacks_work_queues()) GTEST_SKIP() << "so many ranks on one GPU must be processes";
  on_ranks([](Rank& rank) {
    constexpr std::size_t width = 16;
    const std::size_t rows = 12 * static_cast<std::size_t>(rank.size);
    const auto shard = rank.ordinary<float>(12 * width);
    const auto weight = rank.ordinary<float>(width * width);
    const auto [gathered, hidden, partial] = std::array{
        rank.ordinary<float>(rows * width), rank.ordinary<float>(rows * width), rank.ordinary<float>(rows * width)};
    rank.fill(weight, 1.0F / width);
    const auto layer = [&, gathered = gathered, hidden = hidden, partial = partial] {
      all_gather_matmul(rank.comm, shard, gathered, {{weight, hidden, width}}, {rows, width}, rank.stream,
                        {.chunk_rows = 4});
      all_reduce(rank.comm, hidden, hidden, rank.stream, {.op = ReduceOp::max, .algorithm = Algorithm::one_shot});
      matmul_reduce_scatter(rank.comm, hidden, partial, {weight, shard, width}, {rows, width}, rank.stream,
                            {.chunk_rows = 4});
      all_gather(rank.comm, shard, gathered, rank.stream, {.algorithm = Algorithm::one_shot});
    };
    const Work replay = rank.prepare(layer);
    for (int round = 0; round < rounds(100); ++round) {
      rank.fill(shard, static_cast<float>(round + rank.me));
      if (round % 9 == rank.me) std::this_thread::sleep_for(2ms);
      rank.run_alone(round % 3 == 2 ? Work(layer) : replay);
      EXPECT_THAT(rank.read(gathered.subspan(static_cast<std::size_t>(rank.next) * shard.size(), shard.size())),
                  testing::Each(static_cast<float>((round + rank.next) * rank.size)));
    }
  });
}

TEST_P(TwoRanks, RefusesMatmulsThatDoNotFit) {
  on_ranks([](Rank& rank) {
    const auto x = rank.ordinary<float>(1000);
    const auto part = [&](std::size_t index, std::size_t count) { return x.subspan(index * 100, count); };
    const auto gather = [&](ArrayRef shard, const MatmulProduct& product, const MatmulShape& shape,
                            const std::string& phrase) {
      expect_error<InvalidArgument>(
          [&] { all_gather_matmul(rank.comm, shard, part(1, 24), {product}, shape, rank.stream); }, {phrase});
    };
    const MatmulProduct fits{part(2, 20), part(3, 30), 5};
    gather(part(0, 11), fits, {6, 4}, "shard has 11 elements of float32, and must have 12");
    gather(part(0, 16), fits, {8, 4}, "gathered has 24 elements");
    gather(part(0, 12), {part(2, 24), part(3, 30), 5}, {6, 4}, "a weight has 24 elements");
    gather(part(0, 12), {part(2, 20), part(3, 24), 5}, {6, 4}, "an output has 24 elements");
    gather(part(0, 12), {part(2, 20), part(1, 30), 5}, {6, 4}, "an output overlaps gathered");
    gather(part(0, 12), fits, {6, 4, 1, std::vector<std::size_t>{3, 4}}, "add up to more than 6");
    gather(part(0, 12), fits, {SIZE_MAX, 4}, "too large");
    gather(rank.ordinary<int>(12), fits, {6, 4}, "not int32");
    const auto scatter = [&](ArrayRef partial, ArrayRef output, const std::string& phrase) {
      expect_error<InvalidArgument>(
          [&] {
            matmul_reduce_scatter(rank.comm, part(1, 24), partial, {part(2, 20), output, 5}, {6, 4}, rank.stream);
          },
          {phrase});
    };
    scatter(part(3, 29), part(4, 15), "partial has 29 elements");
    scatter(part(3, 30), part(4, 30), "output has 30 elements of float32, and must have 15");
    scatter(part(3, 30), part(3, 15), "output overlaps partial");
  });
}

TEST_P(ThreeRanks, ReportsMatmulsOfDifferentRows) {
  on_ranks([](Rank& rank) {
    const auto weight = rank.ordinary<float>(16);
    const auto input = rank.ordinary<float>(1024);
    expect_mismatch(rank,
                    [&](bool odd, auto* data, auto* shared) {
                      const std::size_t rows = odd ? 9 : 12;
                      const ArrayRef partial(shared, rows * 4, DataType::float32);
                      const ArrayRef output(data, rows / 3 * 4, DataType::float32);
                      matmul_reduce_scatter(rank.comm, input.first(rows * 4), partial, {weight, output, 4}, {rows, 4},
                                            rank.stream, {.chunk_rows = odd ? 0U : 2U});
                    },
                    {"matmul_reduce_scatter(sum of 36 float32", "matmul_reduce_scatter(sum of 48 float32"});
  });
}

TEST_P(TwoRanks, FillsAMatmulsOutputsWithNanAfterATimeout) {
  options.timeout = 2s;
  on_ranks([](Rank& rank) {
    const auto input = rank.ordinary<float>(64);
    std::vector<std::span<float>> outputs;
    for (const std::size_t count : {64U, 64U, 32U, 64U, 64U, 32U})
      rank.fill(outputs.emplace_back(rank.ordinary<float>(count)), 1.0F);
    const auto partial = rank.ordinary<float>(64);
    rank.fill(input, 1.0F);
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    const auto layer = [&](std::size_t chunk_rows, const std::span<float>* to) {
      all_gather_matmul(rank.comm, input.first(32), to[0], {{input, to[1], 8}}, {8, 8}, stream, {chunk_rows});
      matmul_reduce_scatter(rank.comm, input, partial, {input, to[2], 8}, {8, 8}, stream, {.chunk_rows = chunk_rows});
    };
    const Work enqueue = rank.prepare([&] {
      layer(2, outputs.data());
      layer(0, &outputs[3]);
    });
    if (rank.me == 0) {
      enqueue();
      expect_error<Timeout>([&] { rank.comm.synchronize(stream); },
                            {"waiting for rank 1 in all_gather_matmul(64 float32", "collective 1"});
      for (const auto output : outputs) EXPECT_THAT(rank.read(output), testing::Each(IsNan()));
    }
    rank.meet();
  });
}

TEST_P(OnGpu, DoesNotAcceptWhatAFailedRanksCopiesHaveOverwritten) {
  if (GetParam().mode != Mode::graph) GTEST_SKIP() << "the host would refuse the late rank's call";
  options.timeout = 1s;
  on_ranks([](Rank& rank) {
    const auto sum = rank.ordinary<float>(64);
    const auto input = rank.ordinary<float>(64);
    const auto partial = rank.ordinary<float>(64);
    const auto output = rank.ordinary<float>(32);
    for (const auto array : {sum, input}) rank.fill(array, 1.0F);
    const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
    const Work calls = rank.prepare([&] {
      all_reduce(rank.comm, sum, sum, stream, {.algorithm = Algorithm::one_shot});
      if (rank.me == 0)
        matmul_reduce_scatter(rank.comm, input, partial, {input, output, 8}, {8, 8}, stream, {.chunk_rows = 2});
    });
    // Rank 1 starts once rank 0 has failed.
    if (rank.me == 1) rank.meet();
    expect_error<Timeout>([&] {
      calls();
      rank.comm.synchronize(stream);
    });
    if (rank.me == 0) rank.meet();
    EXPECT_THAT(rank.read(sum), testing::Each(IsNan()));
  });
}

}  // namespace
}  // namespace peerheap::test
