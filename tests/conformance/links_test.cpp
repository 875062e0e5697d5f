// Measuring the links gives all ranks one answer, and changes no result.
#include "conformance/harness.hpp"
#include "environment.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

TEST_P(FewAnywhere, AgreesOnMeasuredLinksAndGivesTheSameBits) {
  const Environment environment{{"PEERHEAP_MEASURE_LINKS", "1"}};
  on_ranks([](Rank& rank) {
    const detail::Context& context = detail::context_of(rank.comm);
    const tuning::LinkSpeed speed = context.topology().speed;
    EXPECT_EQ(speed.measured, context.size() > 1);
    EXPECT_TRUE(speed.hop_us > 0 && speed.fence_us >= 0 && speed.sent_us > 0 && speed.sent_to_next_us > 0);

    const auto own = rank.ordinary<double>(1);
    const auto all = rank.ordinary<double>(static_cast<std::size_t>(rank.size));
    rank.fill(own, speed.hop_us + speed.fence_us + speed.sent_us + speed.sent_to_next_us);
    rank.run([&] { all_gather(rank.comm, own, all, rank.stream); });
    for (int peer = 0; const double theirs : rank.read(all)) {
      if (rank.comm.machine_of(peer++) != rank.comm.machine_of(rank.me)) continue;
      EXPECT_EQ(theirs, rank.read(own).front());
    }

    Arena arena(rank, 2 * mib, /*symmetric=*/false);
    for (const std::size_t count : {5U, 3001U, 70'001U, 1'000'003U}) {
      const Sample sample = Sample::make(DataType::bfloat16, ReduceOp::sum, count, rank.comm, count);
      const ArrayRef array(arena.place(sample.input), count, DataType::bfloat16);
      rank.run([&] { all_reduce(rank.comm, array, array, rank.stream); });
      EXPECT_TRUE(same_values(DataType::bfloat16, sample.expected, arena.take()));
    }
  });
}

TEST_P(TwoRanks, MeasuresRealLinksUnlessToldNotToAndPassesTheFiguresOn) {
  const auto speed_of = [](Communicator& comm) { return detail::context_of(comm).topology().speed; };
  on_ranks([&](Rank& rank) {
    const runtime::Topology& topology = detail::context_of(rank.comm).topology();
    const bool is_real = topology.link != Link::cpu && topology.link != Link::same_gpu;
    const bool run_at_once =
        !topology.gpu || topology.gpu->under_mps || topology.neighbours.on_gpu == topology.neighbours.in_context;
    EXPECT_EQ(topology.speed.measured, is_real && run_at_once);
  });
  for (const bool measures : {false, true}) {
    const Environment environment{{"PEERHEAP_MEASURE_LINKS", measures ? "1" : "0"}};
    on_ranks([&](Rank& rank) {
      Communicator child = rank.comm.split(0).value();  // NOLINT(bugprone-unchecked-optional-access)
      EXPECT_EQ(speed_of(rank.comm).measured, measures);
      EXPECT_EQ(speed_of(child), speed_of(rank.comm));
    });
  }
}

TEST_P(TwoRanks, DoesNotCountMeasuringAmongTheCollectives) {
  const Environment environment{{"PEERHEAP_MEASURE_LINKS", "1"}};
  on_ranks([](Rank& rank) {
    expect_mismatch(rank,
                    [&](bool odd, auto* data, auto*) { broadcast(rank.comm, {data, odd ? 8U : 9U}, 0, rank.stream); },
                    {"collective 100"});
  });
}

}  // namespace
}  // namespace peerheap::test
