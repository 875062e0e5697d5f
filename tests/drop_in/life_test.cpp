// How communicators begin, divide and end, by NCCL's documents. NVIDIA's library must pass these too.
#include <array>

#include "harness.hpp"

namespace peerheap::drop_in {
namespace {

std::pair<int, int> rank_and_size(ncclComm_t comm) {
  std::pair both(-1, -1);
  ok(ncclCommUserRank(comm, &both.first));
  ok(ncclCommCount(comm, &both.second));
  return both;
}

/// One thread makes the calls of both ranks.
void drive(std::array<Rank, 2>& ranks) {
  const std::array xs{ranks[0].array(Values(100'000, 1)), ranks[1].array(Values(100'000, 2))};
  const std::array ys{ranks[0].array(Values(100'000)), ranks[1].array(Values(100'000))};
  const auto in_one_group = [&](const auto& call) {
    ok(ncclGroupStart());
    for (const std::size_t i : {0U, 1U}) call(ranks.at(i), xs.at(i), ys.at(i));
    ok(ncclGroupEnd());
  };
  in_one_group([](Rank& rank, const Array& x, const Array& y) {
    ok(ncclSend(x.data, x.count, ncclFloat, 1 - rank.me, rank.comm, rank.stream));
    ok(ncclRecv(y.data, y.count, ncclFloat, 1 - rank.me, rank.comm, rank.stream));
  });
  in_one_group([](Rank& rank, const Array& x, const Array& /*y*/) {
    ok(ncclAllReduce(x.data, x.data, x.count, ncclFloat, ncclSum, rank.comm, rank.stream));
  });
  for (const std::size_t i : {0U, 1U}) {
    EXPECT_EQ(ranks.at(i).read(xs.at(i)), Values(100'000, 3));
    EXPECT_EQ(ranks.at(i).read(ys.at(i)), Values(100'000, 2 - ranks.at(i).me));
  }
  in_one_group([](Rank& rank, const Array& /*x*/, const Array& /*y*/) { ok(ncclCommFinalize(rank.comm)); });
  for (const Rank& rank : ranks) ok(ncclCommDestroy(rank.comm));
}

TEST(Nccl, LetsOneThreadMakeAndDriveAllRanks) {
  std::array ranks{Rank(0, 2), Rank(1, 2)};
  const std::array gpus{ranks[0].gpu.value_or(0), ranks[1].gpu.value_or(1)};
  std::array<ncclComm_t, 2> comms{};
  ASSERT_TRUE(gives(ncclCommInitAll(comms.data(), 2, gpus.data()), ncclSuccess));
  std::tie(ranks[0].comm, ranks[1].comm) = std::tuple(comms[0], comms[1]);
  drive(ranks);

  ncclUniqueId id{};
  ok(ncclGetUniqueId(&id));
  ok(ncclGroupStart());
  for (Rank& rank : ranks) {
    rank.make_current();
    ok(ncclCommInitRank(&rank.comm, 2, id, rank.me));
  }
  ASSERT_TRUE(gives(ncclGroupEnd(), ncclSuccess));
  drive(ranks);
}

TEST(Nccl, SetsUpWithoutBlockingAndAbortsASetUpThatCannotEnd) {
  on_threads(2, [](Rank& rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (rank.me == 1) rank.all->arrive_and_wait();
    EXPECT_TRUE(gives(ncclCommInitRankScalable(&rank.comm, 2, rank.me, 1, &rank.id, &config), ncclInProgress));
    if (ncclResult_t state{}; rank.me == 0) {
      ok(ncclCommGetAsyncError(rank.comm, &state));
      EXPECT_EQ(state, ncclInProgress);
      rank.all->arrive_and_wait();
    }
    ok(settled(rank.comm));
    EXPECT_EQ(rank_and_size(rank.comm), std::pair(rank.me, 2));

    ncclComm_t child = nullptr;
    const ncclResult_t split = ncclCommSplit(rank.comm, 0, -rank.me, &child, nullptr);
    EXPECT_TRUE(split == ncclInProgress || split == ncclSuccess);  // NCCL 2.30 gives the second, before it has finished
    ok(settled(rank.comm));
    ok(settled(child));
    EXPECT_EQ(rank_and_size(child), std::pair(1 - rank.me, 2));
    ok(ncclCommAbort(child));

    ncclUniqueId unshared{};
    ncclComm_t lonely = nullptr;
    ok(ncclGetUniqueId(&unshared));
    EXPECT_TRUE(gives(ncclCommInitRankConfig(&lonely, 2, unshared, rank.me, &config), ncclInProgress));
    ok(ncclCommAbort(lonely));
  });
}

TEST(Nccl, SplitsAndShrinks) {
  on_ranks(4, [](Rank& rank) {
    ncclComm_t child = nullptr;
    ok(ncclCommSplit(rank.comm, rank.me == 1 ? NCCL_SPLIT_NOCOLOR : rank.me % 2, -rank.me, &child, nullptr));
    EXPECT_EQ(child == nullptr, rank.me == 1);
    if (child != nullptr) {
      EXPECT_EQ(rank_and_size(child), std::pair(rank.me == 0 ? 1 : 0, rank.me == 3 ? 1 : 2));
      EXPECT_EQ(rank.sum_over(child), 4);
      ok(ncclCommDestroy(child));
    }

    int excluded = 1;
    if (rank.me == excluded) return;
    ok(ncclCommShrink(rank.comm, &excluded, 1, &child, nullptr, NCCL_SHRINK_DEFAULT));
    EXPECT_EQ(rank_and_size(child), std::pair(std::max(rank.me - 1, 0), 3));
    EXPECT_EQ(rank.sum_over(child), 1 + 3 + 4);
    ok(ncclCommDestroy(child));
  });
}

TEST(Nccl, SplitsWhatItHasRevoked) {
  on_ranks(2, [](Rank& rank) {
    EXPECT_EQ(rank.sum_over(rank.comm), 3);
    rank.all->arrive_and_wait();
    ok(ncclCommRevoke(rank.comm, NCCL_REVOKE_DEFAULT));
    const Array x = rank.array({1});
    EXPECT_TRUE(gives(ncclBcast(x.data, 1, ncclFloat, 0, rank.comm, rank.stream), ncclInvalidUsage, "revoked"));
    ncclComm_t child = nullptr;
    ok(ncclCommSplit(rank.comm, 0, 0, &child, nullptr));
    EXPECT_EQ(rank.sum_over(child), 3);
    ok(ncclCommDestroy(child));
  });
}

TEST(Nccl, LetsPeersFinishWhenARankThatHasFinishedAborts) {
  on_ranks(3, [](Rank& rank) {
    if (rank.me == 0) ok(ncclCommAbort(std::exchange(rank.comm, nullptr)));
    rank.all->arrive_and_wait();
    if (rank.me == 0) return;
    const Array x = rank.array({1.0 * rank.me});
    ok((rank.me == 1 ? ncclSend(x.data, 1, ncclFloat, 2, rank.comm, rank.stream)
                     : ncclRecv(x.data, 1, ncclFloat, 1, rank.comm, rank.stream)));
    EXPECT_EQ(rank.read(x), Values{1});
  });
}

TEST(Nccl, RefusesBadArgumentsAndGoesOn) {
  ncclComm_t none = nullptr;
  ncclConfig_t uninitialized{};
  EXPECT_TRUE(gives(ncclGroupEnd(), ncclInvalidUsage, "outside a group"));
  EXPECT_TRUE(gives(ncclGetUniqueId(nullptr), ncclInvalidArgument, "uniqueId is NULL"));
  on_ranks(2, [](Rank& rank) {
    const Array x = rank.array({1});
    const auto reduce = [&](ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm) {
      return ncclReduce(x.data, x.data, 1, type, op, root, comm, rank.stream);
    };
    if (rank.me == 0) {  // the process has one last error
      EXPECT_TRUE(gives(reduce(ncclNumTypes, ncclSum, 0, rank.comm), ncclInvalidArgument, "no ncclDataType_t"));
      EXPECT_TRUE(gives(reduce(ncclFloat, ncclNumOps, 0, rank.comm), ncclInvalidArgument, "no reduction"));
      EXPECT_TRUE(gives(reduce(ncclFloat, ncclSum, 0, nullptr), ncclInvalidArgument, "comm is NULL"));
      ok(ncclGroupStart());
      ok(reduce(ncclFloat, ncclSum, 0, rank.comm));
      EXPECT_TRUE(gives(reduce(ncclFloat, ncclSum, 2, rank.comm), ncclInvalidArgument, "root is 2"));
      EXPECT_TRUE(gives(ncclGroupEnd(), ncclInvalidArgument, "root is 2"));
    }
    EXPECT_EQ(rank.sum_over(rank.comm), 3);
  });
  ncclUniqueId id{};
  ok(ncclGetUniqueId(&id));
  EXPECT_TRUE(gives(ncclCommInitRank(&none, 2, id, 2), ncclInvalidArgument, "rank 2 is out of range"));
  EXPECT_TRUE(
      gives(ncclCommInitRankConfig(&none, 1, id, 0, &uninitialized), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER"));
}

}  // namespace
}  // namespace peerheap::drop_in
