// Peer access for each allocator, on a fake machine.
#include <thread>

#include "expect.hpp"
#include "peer/fake_driver.hpp"
#include "peerheap/peer_access.hpp"

namespace peerheap::test {
namespace {

using peer::Reach;
using testing::ElementsAre;

class PeerAccess : public testing::Test {
 protected:
  /// Whether a kernel of that GPU could read the range.
  bool reaches(int gpu, const std::byte* data, std::size_t bytes) {
    try {
      hardware.touch({gpu, nullptr}, data, bytes, false);
      return true;
    } catch (const GpuFault&) {
      return false;
    }
  }

  FakeHardware hardware{4, Reach::plain};
  FakeDriver driver{hardware, {0, 1, 2, 3}};
  StandIn stand_in{driver};
};

TEST_F(PeerAccess, CoversAPairsAllocationsAndDefaultPoolOneWay) {
  const std::byte* allocated = hardware.malloc(2, 100);
  const std::byte* pooled = hardware.from_pool(hardware.default_pool(2), 100);
  EXPECT_TRUE(enable_peer_access(1, 2));
  EXPECT_THAT(hardware.started, ElementsAre(1, 2));
  EXPECT_TRUE(reaches(1, allocated, 100) && reaches(1, pooled, 100) && reaches(1, hardware.malloc(2, 1), 1));
  EXPECT_FALSE(reaches(2, hardware.malloc(1, 1), 1));
  EXPECT_FALSE(reaches(1, hardware.from_pool(hardware.new_pool(2), 1), 1));
  EXPECT_FALSE(reaches(1, hardware.map(hardware.reserve(64), 2, 64), 1));
  EXPECT_TRUE(enable_peer_access(3, 3));
  EXPECT_EQ(hardware.host_waits, 0);
}

TEST_F(PeerAccess, FindsOutWhoAllocatedARange) {
  for (const std::byte* data :
       {hardware.malloc(1, 64), hardware.from_pool(hardware.new_pool(2), 64), hardware.map(hardware.reserve(64), 3, 64),
        hardware.map(hardware.reserve(64), cpu_device, 64)}) {
    EXPECT_FALSE(reaches(0, data, 64));
    EXPECT_TRUE(enable_peer_access(0, data + 10, 20));
    EXPECT_TRUE(reaches(0, data, 64));
    const int grants = hardware.grants;
    EXPECT_TRUE(enable_peer_access(0, data, 64));
    EXPECT_EQ(hardware.grants, grants);
  }
}

TEST_F(PeerAccess, FollowsASegmentThatGrowsAndIsRemapped) {
  std::byte* segment = hardware.reserve(400);
  for (const int at : {0, 100, 200}) hardware.map(segment + at, 1, 100);
  EXPECT_TRUE(enable_peer_access(0, segment + 50, 100));
  EXPECT_TRUE(reaches(0, segment, 200));
  EXPECT_FALSE(reaches(0, segment + 200, 1));
  expect_error<InvalidArgument>([&] { (void)enable_peer_access(0, segment, 400); }, {"runs 100 bytes past the end"});

  hardware.map(segment + 300, 2, 100);
  hardware.map(segment + 100, 1, 100);
  EXPECT_FALSE(reaches(0, segment + 100, 1));
  EXPECT_TRUE(enable_peer_access(0, segment, 400));
  EXPECT_TRUE(reaches(0, segment, 400));
}

TEST_F(PeerAccess, SaysNoForALinkThatIsMissingBrokenOrOneTooMany) {
  hardware.reach[{0, 1}] = Reach::none;
  hardware.loses_writes = {{0, 2}};
  hardware.loses_reads = {{1, 2}};
  hardware.most_peers = 2;
  EXPECT_FALSE(enable_peer_access(0, 1));
  EXPECT_FALSE(enable_peer_access(0, hardware.map(hardware.reserve(8), 1, 8), 8));
  EXPECT_FALSE(enable_peer_access(0, hardware.malloc(2, 8), 8));
  hardware.enabled.emplace(1, 2);
  EXPECT_FALSE(enable_peer_access(1, 2));
  EXPECT_THAT(hardware.enabled, ElementsAre(Pair{1, 2})) << "a broken link is left as it was found";
  EXPECT_TRUE(enable_peer_access(1, 0) && enable_peer_access(2, 0) && enable_peer_access(2, 1));
  EXPECT_FALSE(enable_peer_access(2, 3));
}

TEST_F(PeerAccess, RefusesWhatDoesNotExist) {
  const std::byte* freed = hardware.malloc(1, 64);
  hardware.free(freed);
  const auto refuses = [](const std::function<bool()>& call, const std::string& phrase) {
    expect_error<InvalidArgument>(call, {phrase});
  };
  refuses([] { return enable_peer_access(0, 4); }, "there is no GPU 4; this process sees 4");
  refuses([] { return enable_peer_access(-1, 0); }, "there is no GPU -1");
  refuses([&] { return enable_peer_access(0, freed, 64); }, "has been freed, or is ordinary host memory");
  refuses([&] { return enable_peer_access(0, nullptr, 1); }, "has been freed");
  refuses([&] { return enable_peer_access(0, hardware.malloc(1, 64), 65); }, "runs 1 bytes past the end");
  refuses([&] { return enable_peer_access(0, freed, SIZE_MAX); }, "over the limit");
  EXPECT_TRUE(enable_peer_access(0, nullptr, 0));
}

TEST_F(PeerAccess, GoesByThisProcesssOrdinals) {
  FakeDriver permuted(hardware, {3, 1});
  const StandIn other(permuted);
  const std::byte* data = hardware.from_pool(hardware.new_pool(1), 8);
  EXPECT_TRUE(enable_peer_access(0, data, 8));
  EXPECT_THAT(hardware.enabled, ElementsAre(Pair{3, 1}));
  EXPECT_TRUE(reaches(3, data, 8));
  EXPECT_FALSE(reaches(0, data, 8));
}

TEST_F(PeerAccess, TriesEachLinkOnceWhateverTheThreads) {
  {
    std::vector<std::jthread> threads(4);
    for (auto& thread : threads) {
      thread = std::jthread([&] {
        stand_in_on_this_thread(&stand_in.machine);
        for (int pair = 0; pair < 16; ++pair) EXPECT_TRUE(enable_peer_access(pair / 4, pair % 4));
      });
    }
  }
  EXPECT_EQ(hardware.enabled.size(), 12);
  EXPECT_EQ(hardware.launches[0], 2 * 3);  // a write and a read for each peer
}

TEST_F(PeerAccess, HasAFakeThatSeesARace) {
  const std::byte* data = hardware.malloc(0, 8);
  EXPECT_TRUE(enable_peer_access(1, 0));
  hardware.touch({0, nullptr}, data, 8, true);
  EXPECT_THROW(hardware.touch({1, nullptr}, data + 7, 1, false), GpuFault);
  driver.wait({1, nullptr}, driver.mark({0, nullptr}));
  hardware.touch({1, nullptr}, data, 8, false);
}

}  // namespace
}  // namespace peerheap::test
