#include "bootstrap/meeting_address.hpp"

#include <future>

#include "base/os/process.hpp"
#include "bootstrap/job.hpp"
#include "environment.hpp"
#include "expect.hpp"

namespace peerheap::test {
namespace {

using namespace std::chrono_literals;
using bootstrap::MeetingAddress;

std::string what_nccl_reads() { return os::env("NCCL_COMM_ID").value_or("nothing"); }

TEST(MeetingAddress, HidesTheUsersFromNcclAloneUntilTheLastHolderEnds) {
  const Environment set{{"NCCL_COMM_ID", "user:1"}};
  std::optional<MeetingAddress> first(std::in_place, "");
  std::optional<MeetingAddress> second(std::in_place, "");
  first.reset();
  EXPECT_EQ(what_nccl_reads(), "nothing");
  EXPECT_EQ(bootstrap::root_address({}), "user:1");
  second.reset();
  EXPECT_EQ(what_nccl_reads(), "user:1");
}

TEST(MeetingAddress, IsNotHiddenWhileRanksMeetThere) {
  std::optional<MeetingAddress> meeting(std::in_place, "ours:1");
  auto hidden = std::async(std::launch::async, [] {
    const MeetingAddress none("");
    return what_nccl_reads();
  });
  EXPECT_EQ(hidden.wait_for(100ms), std::future_status::timeout);
  EXPECT_EQ(what_nccl_reads(), "ours:1");
  meeting.reset();
  EXPECT_EQ(hidden.get(), "nothing");
}

TEST(MeetingAddress, IsSetBesideAThreadThatIsStuckInNccl) {
  const Environment set{{"NCCL_COMM_ID", "user:1"}};
  std::optional<MeetingAddress> stuck(std::in_place, "");
  std::optional<MeetingAddress> meeting(std::in_place, "ours:1");
  stuck.reset();
  EXPECT_EQ(what_nccl_reads(), "ours:1");
  meeting.reset();
  EXPECT_EQ(what_nccl_reads(), "user:1");
}

}  // namespace
}  // namespace peerheap::test
