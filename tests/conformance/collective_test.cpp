// All-gather, reduce-scatter, broadcast, reduce and all-to-all give the reference's bits for any count, alignment,
// memory and algorithm.
#include <numeric>
#include <thread>

#include "base/data_types.hpp"
#include "conformance/harness.hpp"
#include "kernel/packet.hpp"

namespace peerheap::test {
namespace {

using Counts = std::vector<std::size_t>;

struct Way {
  Algorithm algorithm = Algorithm::automatic;
  bool symmetric = false;
  bool in_place = false;
  std::size_t offset = 0;
};

const std::array ways{Way{Algorithm::push},           Way{Algorithm::push, true, true, 8},
                      Way{Algorithm::one_shot},       Way{Algorithm::one_shot, false, true, 8},
                      Way{Algorithm::one_shot, true}, Way{Algorithm::one_shot, true, true, 8},
                      Way{Algorithm::pipelined},      Way{Algorithm::pipelined, true, true, 8}};

class Collectives {
 public:
  Collectives(Rank& rank, std::size_t bytes)
      : rank_(rank), me_(static_cast<std::size_t>(rank.me)), inputs_(rank, bytes), outputs_(rank, bytes) {}

  [[nodiscard]] Counts equal(std::size_t count) const { return Counts(static_cast<std::size_t>(rank_.size), count); }

  /// The second rank has nothing.
  [[nodiscard]] Counts uneven(std::size_t most) const {
    Counts counts = equal(0);
    for (std::size_t i = 0; i < counts.size(); ++i) counts[i] = i == 1 ? 0 : most - (i * 37 % most);
    return counts;
  }

  void gather(const Counts& counts, const Way& way, DataType type = DataType::byte) {
    const auto trace = start("all_gather", counts.front(), way);
    Bytes expected;
    for (std::size_t peer = 0; peer < counts.size(); ++peer) append(expected, values(type, counts[peer], peer));
    const std::size_t begin = start_of(counts) * size_of(type);
    const Bytes own = values(type, counts[me_], me_);
    Bytes before = untouched(expected.size());
    if (way.in_place) std::ranges::copy(own, before.begin() + static_cast<std::ptrdiff_t>(begin));
    std::byte* output = outputs_[way.symmetric].place(before, way.offset);
    const std::byte* input = way.in_place ? output + begin : inputs_[false].place(own);
    rank_.run([&] {
      all_gather(rank_.comm, {input, counts[me_], type}, {output, expected.size() / size_of(type), type}, rank_.stream,
                 {.counts = unless_equal(counts), .algorithm = way.algorithm});
    });
    EXPECT_TRUE(same_values(DataType::byte, expected, outputs_[way.symmetric].take()));
  }

  void scatter(const Counts& counts, const Way& way, DataType type = DataType::bfloat16, ReduceOp op = ReduceOp::sum) {
    const auto trace = start("reduce_scatter", counts.front(), way);
    const std::size_t count = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
    const Sample sample = Sample::make(type, op, count, rank_.comm, seed_);
    const std::size_t begin = start_of(counts) * size_of(type);
    const Bytes expected = part_of(sample.expected, begin, counts[me_] * size_of(type));
    std::byte* input = inputs_[way.symmetric].place(sample.input, way.offset);
    std::byte* output = way.in_place ? input + begin : outputs_[false].place(untouched(expected.size()));
    rank_.run([&] {
      reduce_scatter(rank_.comm, {input, count, type}, {output, counts[me_], type}, rank_.stream,
                     {.op = op, .counts = unless_equal(counts), .algorithm = way.algorithm});
    });
    Bytes input_after = sample.input;
    if (way.in_place) std::ranges::copy(expected, input_after.begin() + static_cast<std::ptrdiff_t>(begin));
    EXPECT_TRUE(same_values(type, input_after, inputs_[way.symmetric].take()));
    EXPECT_TRUE(way.in_place || same_values(type, expected, outputs_[false].take()));
  }

  void spread(std::size_t count, int root, const Way& way, bool from_source = false) {
    const auto trace = start("broadcast", count, way);
    const Bytes expected = values(DataType::byte, count, 0);
    BroadcastOptions options{.algorithm = way.algorithm};
    if (from_source) options.source = ConstArrayRef(rank_.me == root ? inputs_[false].place(expected) : nullptr, count);
    std::byte* data =
        outputs_[way.symmetric].place(rank_.me == root && !from_source ? expected : untouched(count), way.offset);
    rank_.run([&] { broadcast(rank_.comm, {data, count}, root, rank_.stream, options); });
    EXPECT_TRUE(same_values(DataType::byte, expected, outputs_[way.symmetric].take()));
  }

  void reduce_to(std::size_t count, int root, const Way& way, DataType type = DataType::float16,
                 ReduceOp op = ReduceOp::sum) {
    const auto trace = start("reduce", count, way);
    const Sample sample = Sample::make(type, op, count, rank_.comm, seed_);
    const bool in_place = way.in_place && rank_.me == root;
    std::byte* input = inputs_[way.symmetric].place(sample.input, way.offset);
    std::byte* output = outputs_[false].place(untouched(sample.input.size()));
    const ArrayRef given =
        way.in_place ? ArrayRef(in_place ? input : nullptr, in_place ? count : 0, type) : ArrayRef(output, count, type);
    rank_.run([&] {
      reduce(rank_.comm, {input, count, type}, given, root, rank_.stream, {op, order_of(way.algorithm), way.algorithm});
    });
    EXPECT_TRUE(same_values(type, in_place ? sample.expected : sample.input, inputs_[way.symmetric].take()));
    EXPECT_TRUE(same_values(type, rank_.me == root && !in_place ? sample.expected : untouched(sample.input.size()),
                            outputs_[false].take()));
  }

  void transpose(std::size_t count, const Way& way) {
    const auto trace = start("all_to_all", count, way);
    const auto [sent, expected] = segments([&](std::size_t /*sender*/, std::size_t /*receiver*/) { return count; });
    const std::byte* input = inputs_[way.in_place].place(sent);
    std::byte* output = outputs_[way.symmetric].place(untouched(sent.size()), way.offset);
    rank_.run([&] {
      all_to_all(rank_.comm, {input, sent.size()}, {output, sent.size()}, rank_.stream, {.algorithm = way.algorithm});
    });
    EXPECT_TRUE(same_values(DataType::byte, expected, outputs_[way.symmetric].take()));
  }

  /// One call, or one graph, with new splits each time.
  void transpose_by_splits(std::size_t most_rows, std::size_t row, bool symmetric) {
    const auto ranks = static_cast<std::size_t>(rank_.size);
    const std::size_t room = (ranks * most_rows * row) + (me_ * row);
    const auto splits = rank_.ordinary<std::int64_t>(ranks);
    const auto received = rank_.ordinary<std::int64_t>(ranks);
    const std::byte* input = inputs_[false].place(Bytes(room));
    std::byte* output = outputs_[symmetric].place(Bytes(room));
    const Work call = rank_.prepare([&] {
      all_to_all(rank_.comm, {input, room}, {output, room}, rank_.stream, {.splits = Splits{splits, received, row}});
    });
    for (const std::size_t most : {most_rows, std::size_t{0}, (most_rows / 7) + 1}) {
      const auto trace = start("all_to_all by splits", most, {.symmetric = symmetric});
      const auto rows = [&](std::size_t sender, std::size_t receiver) {
        return (sender + receiver + seed_) % 3 == 0
                   ? 0
                   : most - (((sender * 31) + (receiver * 7)) * (most / 9) % (most + 1));
      };
      auto [sent, expected] =
          segments([&](std::size_t sender, std::size_t receiver) { return rows(sender, receiver) * row; });
      std::vector<std::int64_t> out(ranks);
      std::vector<std::int64_t> in(ranks);
      for (std::size_t peer = 0; peer < ranks; ++peer)
        std::tie(out[peer], in[peer]) =
            std::pair(static_cast<std::int64_t>(rows(me_, peer)), static_cast<std::int64_t>(rows(peer, me_)));
      rank_.processor.write(splits.data(), out);
      inputs_[false].place(sent);
      outputs_[symmetric].place(untouched(room));
      rank_.run_alone(call);
      append(expected, untouched(room - expected.size()));
      EXPECT_TRUE(same_values(DataType::byte, expected, outputs_[symmetric].take()));
      EXPECT_EQ(rank_.read(received), in);
    }
  }

 private:
  testing::ScopedTrace start(const char* operation, std::size_t count, const Way& way) {
    ++seed_;
    return {__FILE__, __LINE__,
            text(operation, " of ", count, " by ", to_string(way.algorithm), ", symmetric ", way.symmetric,
                 ", in place ", way.in_place, ", offset ", way.offset)};
  }

  [[nodiscard]] Bytes values(DataType type, std::size_t count, std::size_t number) const {
    return Sample::alone(type, count, (seed_ << 16) + number).input;
  }

  /// What this rank sends and receives.
  template <class Size>
  [[nodiscard]] std::pair<Bytes, Bytes> segments(Size size) const {
    std::pair<Bytes, Bytes> both;
    for (std::size_t peer = 0; peer < static_cast<std::size_t>(rank_.size); ++peer) {
      append(both.first, values(DataType::byte, size(me_, peer), (me_ * rank_limit) + peer));
      append(both.second, values(DataType::byte, size(peer, me_), (peer * rank_limit) + me_));
    }
    return both;
  }

  [[nodiscard]] std::size_t start_of(const Counts& counts) const {
    return std::accumulate(counts.begin(), counts.begin() + rank_.me, std::size_t{0});
  }

  static std::span<const std::size_t> unless_equal(const Counts& counts) {
    return std::ranges::min(counts) == std::ranges::max(counts) ? std::span<const std::size_t>() : counts;
  }

  Rank& rank_;
  std::size_t me_;
  Arenas inputs_;
  Arenas outputs_;
  std::uint64_t seed_ = 0;
};

Counts odd_counts(const Rank& rank) { return rank.size > 8 ? Counts{0, 129} : Counts{0, 1, 129, 4096, 20'001}; }

TEST_P(Anywhere, GathersEqualAndUnevenShards) {
  on_ranks([](Rank& rank) {
    Collectives checker(rank, 512 * kib);
    for (const Way& way : ways) {
      for (const std::size_t count : odd_counts(rank)) checker.gather(checker.equal(count), way);
      checker.gather(checker.uneven(1500), way, DataType::float32);
    }
  });
}

TEST_P(Anywhere, ReducesAndScattersEqualAndUnevenShards) {
  on_ranks([](Rank& rank) {
    Collectives checker(rank, 512 * kib);
    for (const Way& way : ways) {
      for (const std::size_t count : odd_counts(rank)) checker.scatter(checker.equal(count), way);
      if (way.algorithm != Algorithm::push) checker.scatter(checker.uneven(1500), way, DataType::float32);
    }
  });
}

TEST_P(FewAnywhere, ScattersAndReducesEveryTypeWithEveryOperation) {
  on_ranks([](Rank& rank) {
    Collectives checker(rank, 64 * kib);
    for (const DataType type : reducible_types()) {
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::average, ReduceOp::min, ReduceOp::max, ReduceOp::product}) {
        if (!has_op(type, op)) continue;
        checker.scatter(checker.equal(264), {Algorithm::push}, type, op);
        checker.scatter(checker.equal(264), {Algorithm::one_shot, op == ReduceOp::sum}, type, op);
        checker.scatter(checker.equal(264), {Algorithm::pipelined}, type, op);
        checker.reduce_to(264, rank.size - 1, {}, type, op);
      }
    }
  });
}

TEST_P(Anywhere, BroadcastsFromAndReducesToAnyRoot) {
  on_ranks([](Rank& rank) {
    Collectives checker(rank, 128 * kib);
    int root = 0;
    for (const Algorithm algorithm : algorithms_of(Operation::all_reduce)) {
      for (const Way way : {Way{algorithm}, Way{algorithm, true, true, 2}, Way{algorithm, true}}) {
        for (const std::size_t count : odd_counts(rank)) {
          root = (root + 1) % rank.size;
          checker.spread(count, root, way);
          if (!way.in_place) checker.spread(count, root, way, /*from_source=*/true);
          checker.reduce_to(count, root, way);
          if (algorithm == Algorithm::pipelined)
            checker.reduce_to(count, root, {Algorithm::ring, way.symmetric, way.in_place, way.offset}, DataType::int32);
        }
      }
    }
  });
}

TEST_P(Anywhere, SendsAPartToEachRank) {
  on_ranks([](Rank& rank) {
    Collectives checker(rank, 256 * kib);
    for (const Way& way : ways) {
      for (const std::size_t count : odd_counts(rank)) checker.transpose(count, way);
    }
  });
}

TEST_P(Conformance, SendsPartsWhoseSizesOnlyTheProcessorKnows) {
  on_ranks([](Rank& rank) {
    Collectives checker(rank, mib);
    for (const bool symmetric : {false, true}) {
      checker.transpose_by_splits(100, 48, symmetric);
      checker.transpose_by_splits(333, 1, symmetric);
    }
  });
}

TEST_P(TwoRanks, CountsInTheCallersElementsWhateverTheirType) {
  on_ranks([](Rank& rank) {
    const auto own = rank.ordinary<std::uint16_t>(rank.me == 0 ? 1 : 3);
    const auto whole = rank.ordinary<std::uint16_t>(4);
    const auto turned = rank.ordinary<std::uint16_t>(4);
    const auto splits = rank.ordinary<std::int64_t>(2);
    rank.fill(own, static_cast<std::uint16_t>(1000 + rank.me));
    rank.fill(splits, 1);
    rank.run([&] {
      all_gather(rank.comm, own, whole, rank.stream, {.counts = Counts{1, 3}});
      all_to_all(rank.comm, whole, turned, rank.stream, {.splits = Splits{.sent = splits, .row_elements = 2}});
    });
    EXPECT_THAT(rank.read(turned), testing::ElementsAre(1000 + rank.me, 1001, 1000 + rank.me, 1001));
  });
}

TEST_P(FewAnywhere, MovesShardsLargerThanTheWorkspace) {
  options.workspace_bytes = mib;
  on_ranks([](Rank& rank) {
    const std::size_t bytes = round_down(mib / static_cast<std::size_t>(rank.size), 16) + 48;
    Collectives checker(rank, 2 * mib);
    for (const Way way :
         {Way{Algorithm::push}, Way{Algorithm::one_shot}, Way{Algorithm::pipelined}, Way{Algorithm::automatic, true}}) {
      checker.gather(checker.equal(bytes), way);
      checker.gather(checker.uneven(bytes), way);
      checker.scatter(checker.equal(bytes / 2), way);
      checker.transpose(bytes, way);
      checker.spread(bytes, 1, way);
    }
    checker.scatter(checker.uneven(bytes / 2), {});
    if (rank.comm.machines() == 1) checker.transpose_by_splits(bytes / 16, 16, false);
    for (const Algorithm algorithm : {Algorithm::two_shot, Algorithm::pipelined}) {
      checker.spread(mib + 1, 1, {algorithm});
      checker.reduce_to(400'001, 1, {algorithm});
    }
  });
}

TEST_P(FewAnywhere, ReplaysEveryCollectiveBackToBackWithALateRank) {
  on_ranks([](Rank& rank) {
    const auto ranks = static_cast<std::size_t>(rank.size);
    constexpr std::size_t count = 700;
    const auto shard = rank.ordinary<int>(count);
    const auto whole = rank.comm.allocate<int>(ranks * count);
    const auto turned = rank.ordinary<int>(ranks * count);
    const auto splits = rank.ordinary<std::int64_t>(ranks);
    rank.fill(splits, 1);
    rank.skip_to(~std::uint64_t{0} - 20);
    // Each pass leaves every rank with the largest of the shards, after going through all the operations.
    const auto pass = [&](Algorithm algorithm) {
      all_gather(rank.comm, shard, whole, rank.stream, {.algorithm = algorithm});
      all_to_all(rank.comm, whole, turned, rank.stream, {.algorithm = algorithm});
      all_to_all(rank.comm, turned, whole, rank.stream,
                 {.splits = rank.comm.machines() == 1 ? std::optional(Splits{.sent = splits, .row_elements = count})
                                                      : std::nullopt});
      reduce_scatter(rank.comm, whole, shard, rank.stream, {.op = ReduceOp::min, .algorithm = algorithm});
      reduce(rank.comm, shard, shard, 1, rank.stream, {.op = ReduceOp::max, .algorithm = algorithm});
      broadcast(rank.comm, shard, 1, rank.stream, {.algorithm = algorithm});
    };
    const Work replay = rank.prepare([&] { pass(Algorithm::push); });
    for (int round = 0; round < rounds(200); ++round) {
      rank.fill(shard, (round * 100) + ((rank.me + round) % rank.size));
      if (round % 16 == rank.me) std::this_thread::sleep_for(2ms);
      rank.run_alone(round % 3 == 0 ? Work([&] { pass(round % 2 == 0 ? Algorithm::one_shot : Algorithm::pipelined); })
                                    : replay);
      EXPECT_THAT(rank.read(shard), testing::Each((round * 100) + rank.size - 1));
    }
  });
}

TEST_P(ThreeRanks, DoesNotTakeALapOldPacketFromARankThatHasSentNoneSince) {
  on_ranks([](Rank& rank) {
    constexpr std::uint64_t lap = kernel::PacketFlag::lap;
    const auto array = rank.ordinary<int>(300);
    const auto push = [&](int root, int value, bool late = false) {
      rank.fill(array, rank.me == root ? value : -1);
      const Work call = rank.prepare([&] { broadcast(rank.comm, array, root, rank.stream, {Algorithm::push}); });
      if (late) std::this_thread::sleep_for(20ms);
      rank.run_alone(call);
      EXPECT_THAT(rank.read(array), testing::Each(value));
    };
    rank.skip_to((2 * lap) + 100);
    push(1, 1);
    rank.skip_to((5 * lap / 2) - 2);  // a whole lap of broadcasts from another root, cut short
    for (int i = 0; i < 6; ++i) push(0, i);
    rank.skip_to((3 * lap) + 100);
    push(1, 2, rank.me == 1);
  });
}

}  // namespace
}  // namespace peerheap::test
