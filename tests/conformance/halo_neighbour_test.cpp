// A halo exchange waits only for its neighbours, and ranks that disagree are still found.
#include <thread>

#include "conformance/halo_harness.hpp"
#include "kernel/packet.hpp"

namespace peerheap::test {
namespace {

FieldLayout rows() { return laid_out(DataType::float32, {5, 700}, {0, 1}); }

/// The ranks stand in a row, whose ends do not meet.
std::vector<HaloAxis> in_a_row(const Rank& rank) { return {{rank.size, 1, Boundary::zero}, {}}; }

TEST_P(ThreeRanks, FinishesAHaloWhileARankThatIsNoNeighbourIsLate) {
  on_ranks([](Rank& rank) {
    for (const Algorithm algorithm : halo_algorithms) {
      TestField field(rank, {rows()}, in_a_row(rank));
      Halo halo(rank.comm, {field.layout}, in_a_row(rank), {.algorithm = algorithm});
      const StreamRef stream = rank.comm.gpu() ? rank.stream : rank.processor.new_stream();
      const Work enqueue = rank.prepare([&] { halo.exchange(field.array(), stream); });
      if (rank.me != 2) enqueue();
      if (rank.me == 0) rank.comm.synchronize(stream);
      rank.meet();
      if (rank.me == 2) enqueue();
      rank.comm.synchronize(stream);
      EXPECT_TRUE(field.is_exchanged());
      rank.meet();
    }
  });
}

TEST_P(FewPeers, KeepsCollectivesApartWhileHalosLetRanksRunAhead) {
  on_ranks([](Rank& rank) {
    TestField field(rank, {rows()}, in_a_row(rank));
    Halo halo(rank.comm, {field.layout}, in_a_row(rank));
    Arena arena(rank, 64 * kib, /*symmetric=*/false);
    for (int round = 0; round < rounds(40); ++round) {
      const auto seed = static_cast<std::uint64_t>(round);
      const Sample sample = Sample::make(DataType::int32, ReduceOp::sum, round % 2 == 0 ? 9 : 9001, rank.comm, seed);
      const ArrayRef array(arena.place(sample.input), sample.input.size() / 4, DataType::int32);
      field.fill(seed);
      const Work work = rank.prepare([&] {
        for (int turn = 0; turn <= round % 4; ++turn) halo.exchange(field.array(), rank.stream);
        all_reduce(rank.comm, array, array, rank.stream);
      });
      if (round % rank.size == rank.me) std::this_thread::sleep_for(2ms);
      rank.run_alone(work);
      EXPECT_TRUE(field.is_exchanged());
      EXPECT_TRUE(same_values(DataType::int32, sample.expected, arena.take()));
    }
  });
}

TEST_P(FewPeers, TellsRanksFarFromOneThatLeavesOutAHalo) {
  on_ranks([](Rank& rank) {
    TestField field(rank, {rows()}, in_a_row(rank));
    Halo halo(rank.comm, {field.layout}, in_a_row(rank));
    const Work work = rank.prepare([&] {
      if (rank.me != rank.size - 1) halo.exchange(field.array(), rank.stream);
      barrier(rank.comm, rank.stream);
    });
    rank.meet();
    expect_error<Mismatch>([&] { rank.run_alone(work); }, {"collective 1", "halo.exchange(plan 1)", "barrier()"});
    rank.meet();
  });
}

TEST_P(ThreeRanks, ReportsAHaloAgainstAnotherWhereNoFaceConnectsTheRanks) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{3, 0}, {1, 1, Boundary::periodic}};
    TestField field(rank, {rows()}, axes);
    Halo first(rank.comm, {field.layout}, axes);
    Halo second(rank.comm, {field.layout}, axes);
    const Work work = rank.prepare([&] { (rank.me == 1 ? second : first).exchange(field.array(), rank.stream); });
    rank.meet();
    expect_error<Mismatch>([&] { rank.run_alone(work); }, {"halo.exchange(plan 1)", "halo.exchange(plan 2)"});
    rank.meet();
  });
}

TEST_P(TwoRanks, DoesNotHoldAHaloThatStalledAgainstACallALapLater) {
  on_ranks([](Rank& rank) {
    TestField field(rank, {rows()}, in_a_row(rank));
    Halo halo(rank.comm, {field.layout}, in_a_row(rank));
    const auto with_late = [&](int late, std::uint64_t calls_before, const Work& call) {
      rank.skip_to(calls_before);
      const Work work = rank.prepare(call);
      if (rank.me == late) std::this_thread::sleep_for(30ms);
      rank.run_alone(work);
    };
    with_late(1, 10, [&] { halo.exchange(field.array(), rank.stream); });
    with_late(0, 10 + kernel::PacketFlag::lap, [&] { barrier(rank.comm, rank.stream); });
    EXPECT_TRUE(field.is_exchanged());
  });
}

TEST_P(ThreeRanks, ExchangesWideAndNarrowFacesInOnePlan) {
  on_ranks([](Rank& rank) {
    const std::vector<HaloAxis> axes{{}, {3, 1, Boundary::periodic}, {}};
    for (const std::size_t narrow : {1U, 2U, 4U}) {
      TestField wide(rank, {laid_out(DataType::float16, {3, 6, 20'000}, {0, 1, 2})}, axes);
      TestField column(rank, {laid_out(DataType::float16, {333, 6, narrow}, {0, 1, 2})}, axes);
      Halo halo(rank.comm, {wide.layout, column.layout}, axes, {.algorithm = Algorithm::push, .max_blocks = 2});
      rank.run([&] { halo.exchange({wide.array(), column.array()}, rank.stream); });
      EXPECT_TRUE(wide.is_exchanged());
      EXPECT_TRUE(column.is_exchanged());
    }
  });
}

}  // namespace
}  // namespace peerheap::test
