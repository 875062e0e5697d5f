// The in-kernel API.
#include <thread>

#include "conformance/gpu_kernels.hpp"
#include "conformance/harness.hpp"
#include "exec/host/lane_group.hpp"

namespace peerheap::test {
namespace {

class RingTest {
 public:
  static constexpr std::size_t width = 1500;

  explicit RingTest(Rank& rank)
      : rank_(rank),
        inbox_(rank.comm.allocate<unsigned>(ring_groups * width)),
        outbox_(rank.comm.allocate<unsigned>(ring_groups * width)),
        scratch_(rank.ordinary<unsigned>(ring_groups * width)),
        wrong_(rank.ordinary<unsigned>(ring_threads)) {
    rank.fill(inbox_, 0U);
    rank.fill(wrong_, 0U);
    rank.meet();
  }

  void run(GroupKind kind, int rounds, Blunder blunder = Blunder::none) {
    const Ring ring{rank_.comm.device_view(),
                    inbox_.device_view(),
                    outbox_.device_view(),
                    scratch_.data(),
                    wrong_.data(),
                    width,
                    static_cast<unsigned>(rounds),
                    blunder};
    rank_.meet();
    rank_.run([&] { launch(ring, kind); });
    EXPECT_THAT(rank_.read(wrong_), testing::Each(0));
    EXPECT_EQ(rank_.read(inbox_).front(),
              (static_cast<unsigned>(rounds - 1) * 1'000'003) + static_cast<unsigned>(rank_.previous));
  }

  [[nodiscard]] const Buffer<unsigned>& inbox() const { return inbox_; }

 private:
  void launch(const Ring& ring, GroupKind kind) const {
#if defined(PEERHEAP_HAS_CUDA)
    if (rank_.comm.gpu()) return launch_ring(ring, kind, rank_.stream);
#endif
    if (kind == GroupKind::thread) return run_ring(device::Thread{}, ring, 0, ring.wrong);
    const int lanes = kind == GroupKind::warp ? 2 : 3;
    exec::LaneBarrier barrier;
    std::vector<std::jthread> threads(static_cast<std::size_t>(lanes));
    for (int lane = 0; auto& thread : threads) {
      thread = std::jthread([&, lane] { run_ring(exec::LaneGroup(lane, lanes, barrier), ring, 0, ring.wrong + lane); });
      ++lane;
    }
  }

  Rank& rank_;
  Buffer<unsigned> inbox_;
  Buffer<unsigned> outbox_;
  std::span<unsigned> scratch_;
  std::span<unsigned> wrong_;
};

TEST_P(Conformance, CommunicatesInsideKernels) {
  on_ranks([](Rank& rank) {
    RingTest ring(rank);
    rank.skip_to((std::uint64_t{1} << 32) - 8);
    for (const GroupKind kind : {GroupKind::thread, GroupKind::warp, GroupKind::block}) {
      ring.run(kind, rounds(kind == GroupKind::thread ? 20 : 200) + static_cast<int>(kind));
    }
  });
}

TEST_P(ThreeRanks, SharesSignalsBetweenKernelsAndStreams) {
  on_ranks([](Rank& rank) {
    RingTest ring(rank);
    for (int turn = 1; turn < 3; ++turn) {
      rank.run([&] {
        signal(rank.comm, rank.next, 0, rank.stream);
        wait_signal(rank.comm, rank.previous, 0, rank.stream);
      });
      ring.run(GroupKind::warp, 2 + turn);
    }
  });
}

TEST_P(ThreeRanks, ReportsAKernelsBadArguments) {
  for (const auto& [blunder, phrase] :
       {std::pair(Blunder::peer, "put with peer 3"), std::pair(Blunder::channel, "channel 256"),
        std::pair(Blunder::range, "a slice that does not fit")}) {
    on_ranks([blunder = blunder, phrase = phrase](Rank& rank) {
      RingTest ring(rank);
      expect_error<InvalidArgument>([&] { ring.run(GroupKind::block, 2, blunder); }, {phrase});
      rank.meet();
      EXPECT_THAT(rank.read(ring.inbox()), testing::Each(0));
    });
  }
}

#if defined(PEERHEAP_HAS_CUDA)
TEST_P(OnGpu, OrdersDataBeforeSignalsUnderLoad) {
  on_ranks([](Rank& rank) {
    RingTest ring(rank);
    const auto data = rank.ordinary<float>(64 * mib);
    const StreamRef beside = rank.processor.new_stream();
    launch_load(data.data(), data.size(), 200, beside);
    ring.run(GroupKind::block, 10'000);
    rank.comm.synchronize(beside);
  });
}
#endif

}  // namespace
}  // namespace peerheap::test
