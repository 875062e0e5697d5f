// What ranks conclude of their links at start-up, on a fake machine.
#include "peer/link_probe.hpp"

#include <thread>

#include "bootstrap/transport.hpp"
#include "expect.hpp"
#include "peer/fake_driver.hpp"

namespace peerheap::test {
namespace {

using peer::Reach;
using testing::HasSubstr;

enum class View : std::uint8_t { all, permuted, masked };
constexpr std::array view_names{"all", "permuted", "masked"};

/// Rank r has GPU `gpus[r]`. Fails the test unless all conclude the same.
peer::LinkProbe probe_on(FakeHardware& hardware, const std::vector<int>& gpus, View view) {
  const auto size = static_cast<int>(gpus.size());
  std::vector<peer::LinkProbe> proofs(gpus.size());
  const auto hub = std::make_shared<detail::ThreadHub>(size);
  {
    std::vector<std::jthread> threads(gpus.size());
    for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
      threads[rank] = std::jthread([&, rank] {
        std::vector<int> visible{0, 1, 2, 3};
        if (view == View::permuted) std::ranges::rotate(visible, visible.begin() + static_cast<int>((rank + 1) % 4));
        if (view == View::masked) visible = {gpus[rank]};
        const auto own = static_cast<int>(std::ranges::find(visible, gpus[rank]) - visible.begin());
        FakeDriver driver(hardware, visible);
        bootstrap::HostGroup host_group(hub->join(static_cast<int>(rank)), static_cast<int>(rank), size,
                                        std::chrono::seconds(10));
        proofs[rank] = peer::probe_links(host_group, "init", driver, own);
      });
    }
  }
  for (const peer::LinkProbe& probed : proofs)
    EXPECT_EQ(std::pair(probed.slowest, probed.fault), std::pair(proofs.front().slowest, proofs.front().fault));
  EXPECT_EQ(proofs.front().slowest == Link::pinned, !proofs.front().fault.empty());
  EXPECT_EQ(proofs.front().fault.empty(), proofs.front().remedy.empty());
  return proofs.front();
}

class Links : public testing::TestWithParam<View> {
 protected:
  peer::LinkProbe probe(const std::vector<int>& gpus = {0, 1, 2, 3}) { return probe_on(hardware, gpus, GetParam()); }
  static Link unless_masked(Link link) { return GetParam() == View::masked ? Link::pcie : link; }

  FakeHardware hardware{4, Reach::atomics};
};

INSTANTIATE_TEST_SUITE_P(, Links, testing::Values(View::all, View::permuted, View::masked),
                         [](const auto& view) { return view_names.at(view.index); });

TEST_P(Links, AreCostedAsNvlinkIfAllAre) { EXPECT_EQ(probe().slowest, unless_masked(Link::nvlink)); }

TEST_P(Links, AreCostedByTheSlowest) {
  hardware.link(1, 3, Reach::plain);
  EXPECT_EQ(probe().slowest, Link::pcie);
}

TEST_P(Links, CountOnlyBetweenTheRanksGpus) {
  hardware.link(0, 1, Reach::none);
  hardware.loses_writes = {{2, 0}};
  EXPECT_EQ(probe({3, 1, 2, 1}).slowest, unless_masked(Link::nvlink));
  EXPECT_FALSE(hardware.started.contains(0));
}

TEST_P(Links, AreNotNeededOnOneGpu) { EXPECT_EQ(probe({2, 2, 2}).slowest, Link::same_gpu); }

TEST_P(Links, FallBackIfOneIsMissingOneWay) {
  hardware.reach[{3, 1}] = Reach::none;
  const bool masked = GetParam() == View::masked;
  const peer::LinkProbe probed = probe();
  EXPECT_THAT(probed.fault,
              HasSubstr(masked ? "rank 3 cannot map its peers' memory, since the GPU of rank 0 (GPU-0) is hidden"
                               : "no peer access from rank 3 (GPU-3) to rank 1 (GPU-1)"));
  EXPECT_THAT(probed.remedy, HasSubstr(masked ? "--gpus-per-node" : "peerheap info"));
}

TEST_P(Links, FallBackIfOneLosesWrites) {
  hardware.loses_writes = {{2, 1}};
  EXPECT_THAT(probe().fault, HasSubstr("writes from rank 2 (GPU-2) to rank 1 (GPU-1) are lost"));
}

TEST_P(Links, FallBackIfOneLosesReads) {
  hardware.loses_reads = {{3, 0}};
  EXPECT_THAT(probe().fault, HasSubstr("reads by rank 3 (GPU-3) to rank 0 (GPU-0) give wrong data"));
}

}  // namespace
}  // namespace peerheap::test
