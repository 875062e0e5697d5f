// What the drop-in promises beyond NCCL's documents.
#include "harness.hpp"

namespace peerheap::drop_in {
namespace {

class DropIn : public testing::Test {
 protected:
  void SetUp() override {
    if (!is_drop_in()) GTEST_SKIP() << "this is NVIDIA's library";
  }
};

/// Waits for the stream, and then expects the failure. On the CPU the call has returned it already.
void expect_failure(Rank& rank, ncclResult_t expected, const std::string& words) {
  (void)rank.read(rank.array({0}));
  ncclResult_t state = ncclSuccess;
  os::poll_for(std::chrono::seconds(10), [&] { return (state = settled(rank.comm)) != ncclSuccess; });
  EXPECT_TRUE(gives(state, expected, words));
  ok(ncclCommAbort(std::exchange(rank.comm, nullptr)));
}

TEST_F(DropIn, GivesARowTheSameBitsInAnyBatch) {
  on_ranks(3, [](Rank& rank) {
    constexpr std::size_t width = 512;
    constexpr DataType type = DataType::bfloat16;
    const Values rows =
        support::to_doubles(type, support::random_values(type, 2048 * width, static_cast<unsigned>(rank.me)));
    const Array in = rank.array(rows, type);
    std::vector<Values> firsts;
    for (const std::size_t batch : {1U, 7U, 2048U}) {
      const Array out = rank.array(rows, type);
      ok(ncclAllReduce(in.data, out.data, batch * width, ncclBfloat16, ncclSum, rank.comm, rank.stream));
      firsts.push_back(rank.read({out.data, width, type}));
    }
    EXPECT_NE(firsts[0], Values(rows.begin(), rows.begin() + width));
    EXPECT_EQ(firsts, std::vector(3, firsts[0]));
  });
}

TEST_F(DropIn, ShowsBothCallsOfAMismatch) {
  on_ranks(2, [](Rank& rank) {
    const Array x = rank.array({1, 2, 3, 4});
    (void)ncclAllReduce(x.data, x.data, rank.me == 0 ? 3 : 4, ncclFloat, ncclSum, rank.comm, rank.stream);
    expect_failure(rank, ncclInvalidUsage, "all_reduce(sum of 3 float32");
  });
  on_ranks(2, [](Rank& rank) {
    const Array x = rank.array({1, 2});
    (void)ncclGather(x.at(static_cast<unsigned>(rank.me)), x.data, 1, ncclFloat, rank.me, rank.comm, rank.stream);
    expect_failure(rank, ncclInvalidUsage, "to root 1");
  });
}

TEST_F(DropIn, TakesAWindowForASymmetricBuffer) {
  on_ranks(2, [](Rank& rank) {
    constexpr std::size_t bytes = 2 << 20;
    void* block = nullptr;
    ncclWindow_t window = nullptr;
    ok(ncclMemAlloc(&block, bytes));
    ok(ncclCommWindowRegister(rank.comm, block, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    void* x = static_cast<char*>(block) + (std::ptrdiff_t{256} * rank.me);
    (void)ncclAllReduce(x, x, 1, ncclFloat, ncclSum, rank.comm, rank.stream);
    expect_failure(rank, ncclInvalidUsage, "symmetric buffer 1 at byte 256");
    ok(ncclMemFree(block));
  });
}

TEST_F(DropIn, EndsAnotherThreadsCallWithAbortAndTellsThePeers) {
  on_ranks(2, [](Rank& rank) {
    const Array x = rank.array({1});
    if (rank.me == 1) {
      ok(ncclRecv(x.data, 1, ncclFloat, 0, rank.comm, rank.stream));
      (void)rank.read(x);
      rank.all->arrive_and_wait();
      return expect_failure(rank, ncclRemoteError, "rank 0 aborted");
    }
    const Array never = rank.array({1});
    ncclComm_t comm = std::exchange(rank.comm, nullptr);
    const std::jthread caller([&] {
      ok(ncclGroupStart());
      ok(ncclSend(x.data, 1, ncclFloat, 1, comm, rank.stream));
      ok(ncclRecv(never.data, 1, ncclFloat, 1, comm, rank.stream));
      EXPECT_EQ(ncclGroupEnd(), rank.gpu ? ncclSuccess : ncclRemoteError);
    });
    rank.all->arrive_and_wait();
    ok(ncclCommAbort(comm));
  });
}

TEST_F(DropIn, RefusesRanksThatDisagreeOnTheirNumber) {
  on_threads(2, [](Rank& rank) {
    EXPECT_TRUE(gives(ncclCommInitRank(&rank.comm, 2 + rank.me, rank.id, rank.me), ncclInvalidUsage, "was told of"));
    EXPECT_EQ(rank.comm, nullptr);
  });
  on_threads(2, [](Rank& rank) {
    EXPECT_TRUE(gives(ncclCommInitRank(&rank.comm, 2, rank.id, 1), ncclInvalidUsage, "two callers are rank 1"));
  });
}

TEST_F(DropIn, RefusesWhatItCannotDoAndWhatIsGone) {
  on_ranks(1, [](Rank& rank) {
    const Array x = rank.array({1});
    const auto broadcast = [&] { return ncclBcast(x.data, 1, ncclFloat, 0, rank.comm, rank.stream); };
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    ok(ncclGroupStart());
    ok(broadcast());
    EXPECT_TRUE(gives(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "PEERHEAP_NCCL_PASS_ON=1"));
    EXPECT_TRUE(gives(ncclMemFree(x.data), ncclInvalidArgument, "not from ncclMemAlloc"));
    ok(ncclCommFinalize(rank.comm));
    EXPECT_TRUE(gives(broadcast(), ncclInvalidUsage, "finalized"));
    ok(ncclCommDestroy(rank.comm));
    EXPECT_TRUE(gives(broadcast(), ncclInvalidArgument, "has been destroyed"));
    rank.comm = nullptr;
  });
}

}  // namespace
}  // namespace peerheap::drop_in
