// Waits that a binding interrupts, with rank 1 never making the call that rank 0 waits in.
#include "base/os/interrupt.hpp"

#include <future>

#include "expect.hpp"
#include "peerheap/peerheap.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {
namespace {

class Interrupt : public testing::Test {
 protected:
  static Communicator join(const ThreadRanks& ranks, int rank) {
    return Communicator::from_threads(
        ranks, rank, {.timeout = std::chrono::seconds(30), .memory = Memory::host, .on_error = [](const Error&) {}});
  }

  const ThreadRanks ranks{2};
  std::future<Communicator> joining = std::async(std::launch::async, [this] { return join(ranks, 1); });
  Communicator comm = join(ranks, 0);
  Communicator peer = joining.get();
};

TEST_F(Interrupt, FailsACollectiveOfTheHostsOnAllRanks) {
  {
    int asked = 0;
    const os::Interruptible scope([&] { return ++asked == 3; });
    expect_error<PeerLost>([&] { (void)comm.allocate<int>(1); }, {"rank 0 was interrupted in allocate"});
    EXPECT_EQ(asked, 3);
  }
  expect_error<PeerLost>([&] { barrier(peer); }, {"rank 0 was interrupted in allocate"});
}

TEST_F(Interrupt, ReachesAKernelOnTheCallersThread) {
  const os::Interruptible scope([&] {
    detail::context_of(comm).give_up("barrier");
    return true;
  });
  expect_error<PeerLost>([&] { barrier(comm); }, {"rank 0 was interrupted in barrier"});
  expect_error<PeerLost>([&] { barrier(peer); }, {"rank 0 was interrupted in barrier"});
}

TEST_F(Interrupt, LeavesTheCommunicatorUsableAfterSynchronize) {
  CpuStream stream;
  barrier(comm, stream);
  {
    const os::Interruptible scope([] { return true; });
    comm.synchronize(stream);
    comm.synchronize();
    EXPECT_FALSE(detail::context_of(comm).executor().idle());
  }
  barrier(peer);
  comm.synchronize();
}

TEST_F(Interrupt, EndsTheQueuedWorkThatCloseWaitsFor) {
  CpuStream stream;
  wait_signal(comm, 1, 0, stream);
  {
    const os::Interruptible scope([] { return true; });
    comm.close();
  }
  stream.synchronize();
  expect_error<PeerLost>([&] { barrier(peer); }, {"rank 0 was interrupted in close"});
}

TEST_F(Interrupt, EndsShrink) {
  const os::Interruptible scope([] { return true; });
  expect_error<PeerLost>([&] { (void)comm.shrink(); }, {"rank 0 was interrupted in shrink"});
}

}  // namespace
}  // namespace peerheap::test
