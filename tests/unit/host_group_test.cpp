// A vote on a new host group that some ranks complete and another does not. The first must not wait for the second
// there.
#include "bootstrap/host_group.hpp"

#include <future>

#include "base/os/interrupt.hpp"
#include "expect.hpp"

namespace peerheap::test {
namespace {

using namespace std::chrono_literals;
using bootstrap::HostGroup;

/// Rank 2 of three dies while it sends its ballot, which reaches rank 0 alone.
class TornVote : public testing::Test {
 protected:
  TornVote() {
    hub_->mailbox(0).deliver(
        2, {.round = 1, .body = bootstrap::pack(std::string_view("split"), true, HostGroup::ballot(std::nullopt, 0))});
  }

  void fail_on_rank_one() {
    hub_->mailbox(1).disconnect(2);
    expect_error<PeerLost>([&] { one_.split(0, 0); });
  }

  std::shared_ptr<detail::ThreadHub> hub_ = std::make_shared<detail::ThreadHub>(3);
  HostGroup zero_{hub_->join(0), 0, 3, 10s};
  HostGroup one_{hub_->join(1), 1, 3, 10s};
};

TEST_F(TornVote, EndsTheSplitOfARankThatHadAllBallots) {
  auto vote = std::async(std::launch::async, [&] { return zero_.split(0, 0); });
  ASSERT_TRUE(hub_->mailbox(1).wait(bootstrap::world_group, os::Clock::now() + 10s,
                                    [](const bootstrap::Inbox& inbox) { return !inbox.data.empty(); }));
  fail_on_rank_one();
  const auto child = vote.get();
  EXPECT_EQ(expect_error<PeerLost>([&] { child->together("split", [] {}); }, {"rank 2 died"}).rank(), 2);
}

TEST_F(TornVote, EndsTheSplitOfARankThatComesLater) {
  fail_on_rank_one();
  EXPECT_EQ(expect_error<PeerLost>([&] { zero_.split(0, 0)->together("split", [] {}); }, {"rank 2 died"}).rank(), 2);
}

/// Only its first message arrives.
class StalledTransport final : public bootstrap::Transport {
 public:
  explicit StalledTransport(std::shared_ptr<Transport> inner) : Transport(inner->job()), inner_(std::move(inner)) {}

  bootstrap::Mailbox& mailbox() override { return inner_->mailbox(); }

  void send(int peer, const bootstrap::Message& message, os::Clock::time_point deadline) override {
    if (!has_sent_.exchange(true)) inner_->send(peer, message, deadline);
  }

 private:
  std::shared_ptr<Transport> inner_;
  std::atomic<bool> has_sent_ = false;
};

TEST(TornShrink, EndsOnARankThatHadSettledWhenAnotherIsInterrupted) {
  const auto hub = std::make_shared<detail::ThreadHub>(2);
  HostGroup zero(std::make_shared<StalledTransport>(hub->join(0)), 0, 2, 10s);
  HostGroup one(hub->join(1), 1, 2, 10s);
  std::atomic<bool> settled = false;
  const std::jthread interrupted([&] {
    const os::Interruptible scope([&] { return settled.load(); });
    expect_error<PeerLost>([&] { one.shrink(10s); });
  });
  const auto child = zero.shrink(10s);
  settled = true;
  expect_error<PeerLost>([&] { child->together("shrink", [] {}); }, {"rank 1 was interrupted in shrink"});
}

/// Rank 1 of two is interrupted while it waits for rank 0, which has not yet called shrink.
class AbandonedShrink : public testing::Test {
 protected:
  AbandonedShrink() {
    const os::Interruptible scope([] { return true; });
    expect_error<PeerLost>([&] { one_.shrink(10s); }, {"interrupted"});
  }

  std::shared_ptr<detail::ThreadHub> hub_ = std::make_shared<detail::ThreadHub>(2);
  HostGroup zero_{hub_->join(0), 0, 2, 10s};
  HostGroup one_{hub_->join(1), 1, 2, 10s};
};

TEST_F(AbandonedShrink, IsNotWaitedFor) {
  ASSERT_EQ(zero_.peer_status().left, bootstrap::only(1));
  EXPECT_EQ(zero_.shrink(10min)->size(), 1);
}

TEST_F(AbandonedShrink, FailsTheHostGroupOnThatRankAlone) {
  EXPECT_TRUE(one_.peer_status().failure);
  EXPECT_FALSE(zero_.peer_status().failure);
}

TEST_F(AbandonedShrink, CannotBeTriedAgainToFormASecondHostGroup) {
  expect_error<InvalidArgument>([&] { one_.shrink(10ms); }, {"rank 1 has left"});
}

}  // namespace
}  // namespace peerheap::test
