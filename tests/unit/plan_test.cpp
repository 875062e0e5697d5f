// The choice of algorithm, and the rules for ranks that share a GPU, on machines that exist only as numbers.
#include "ops/all_reduce/plan.hpp"
#include "base/algorithms.hpp"
#include "base/sizes.hpp"
#include "expect.hpp"
#include "runtime/placement.hpp"

namespace peerheap::ops {
namespace {

using namespace runtime;

using test::expect_error;
using testing::ElementsAre;
using testing::HasSubstr;

AllReduceProblem problem(std::size_t bytes, std::size_t ranks, Link link, bool direct = true) {
  return {bytes,
          ranks,
          32,
          4 * mib / ranks,
          20 * mib / ranks,
          direct,
          direct,
          link,
          tuning::usual_speed(link, static_cast<int>(ranks)),
          Algorithm::automatic};
}

/// Eight ranks on links that have been measured.
AllReduceProblem measured(std::size_t bytes, double to_all_gigabytes, double to_next_gigabytes) {
  AllReduceProblem asked = problem(bytes, 8, Link::pcie, /*direct=*/false);
  asked.speed = {1.5, 1.5, 1e-3 / to_all_gigabytes, 1e-3 / to_next_gigabytes, 1, true};
  return asked;
}

TEST(AllReducePlan, CoversTheMessageWithinTheWorkspaceAndTheCap) {
  for (const std::size_t bytes :
       {std::size_t{0}, std::size_t{2}, 129 * kib, (33 * mib) + 2, (std::size_t{1} << 33) + 10, byte_limit}) {
    for (const std::size_t ranks : {1U, 2U, 3U, 8U, 64U}) {
      for (const Algorithm algorithm : values_of<Algorithm>()) {
        AllReduceProblem asked = problem(bytes, ranks, Link::nvlink, algorithm == Algorithm::automatic);
        asked.algorithm = algorithm;
        const AllReduceSchedule schedule = schedule_all_reduce(asked);
        const AllReducePlan& plan = schedule.plan;
        const auto blocks = static_cast<std::size_t>(plan.blocks);
        EXPECT_TRUE(blocks >= 1 && blocks <= 32 && schedule.threads % 32 == 0 && schedule.threads <= 512);
        if (const auto* slices = std::get_if<Slices>(&schedule.cut)) {
          const auto [share, chunks] = slices->pipeline;
          EXPECT_TRUE(slices->bytes * ranks >= bytes && slices->bytes % 16 == 0 && share % 16 == 0);
          EXPECT_GE(blocks * share * chunks, slices->bytes);
          EXPECT_LE(blocks * share * kernel::Pipeline::cells, asked.staging_slot);
          continue;
        }
        const auto [share, whole_shares, last_share] = std::get<Pieces>(schedule.cut);
        EXPECT_GE(blocks * share * (plan.algorithm == Algorithm::two_shot ? ranks : 1) * plan.launches, bytes);
        EXPECT_EQ((std::size_t{share} * whole_shares) + last_share, bytes);
        EXPECT_EQ(share % 16, 0);
        const std::size_t room = plan.algorithm == Algorithm::push ? asked.inbox_slot / 2 : asked.staging_slot;
        EXPECT_TRUE(!plan.staged || blocks * share <= room);
      }
    }
  }
}

TEST(AllReducePlan, HasAShareForEachRankOfTheLargestJob) {
  AllReduceProblem asked = problem(mib, 8, Link::pcie, /*direct=*/false);
  asked.ranks = job_rank_limit;
  asked.algorithm = Algorithm::pipelined;
  EXPECT_GT(std::get<Slices>(schedule_all_reduce(asked).cut).pipeline.share, 0);
}

TEST(AllReducePlan, PushesSmallMessagesAndSendsLessOnSlowerLinks) {
  const auto choice = [](std::size_t bytes, Link link) { return schedule_all_reduce(problem(bytes, 8, link)).plan; };
  EXPECT_EQ(choice(16 * kib, Link::nvlink).algorithm, Algorithm::push);
  EXPECT_EQ(choice(16 * kib, Link::nvlink).bytes_sent, 16 * kib * 2 * 7);
  EXPECT_EQ(choice(64 * kib, Link::pcie).algorithm, Algorithm::two_shot);
  EXPECT_EQ(choice(8 * mib, Link::nvlink).bytes_sent, 14 * mib);
  EXPECT_FALSE(choice(8 * mib, Link::nvlink).staged);
}

TEST(AllReducePlan, ReadsThePeersInputsOnlyWhereNobodyOverwritesThem) {
  AllReduceProblem asked = problem(mib, 2, Link::nvlink);
  asked.algorithm = Algorithm::one_shot;
  EXPECT_FALSE(schedule_all_reduce(asked).plan.staged);
  asked.readable = false;
  EXPECT_TRUE(schedule_all_reduce(asked).plan.staged);
}

TEST(AllReducePlan, LeavesOneHopSoonerOnALinkThatMeasuresSlower) {
  EXPECT_EQ(schedule_all_reduce(measured(8 * kib, 300, 300)).plan.algorithm, Algorithm::push);
  EXPECT_EQ(schedule_all_reduce(measured(8 * kib, 3, 3)).plan.algorithm, Algorithm::two_shot);
}

TEST(AllReducePlan, TakesTheRingOnlyIfItMayReorderAndWritingToAllIsSlow) {
  const auto choice = [](AllReduceProblem asked, bool may_reorder) {
    asked.may_reorder = may_reorder;
    return schedule_all_reduce(asked).plan.algorithm;
  };
  EXPECT_EQ(choice(measured(32 * mib, 3, 20), true), Algorithm::ring);
  EXPECT_EQ(choice(measured(32 * mib, 3, 20), false), Algorithm::pipelined);
  EXPECT_EQ(choice(measured(32 * mib, 20, 20), true), Algorithm::pipelined);
  EXPECT_EQ(choice(measured(256, 3, 20), true), Algorithm::push);
  AllReduceProblem tuned = measured(32 * mib, 3, 20);
  tuned.algorithm = Algorithm::two_shot;
  EXPECT_EQ(choice(tuned, false), Algorithm::two_shot);
  EXPECT_EQ(choice(tuned, true), Algorithm::ring);
}

TEST(AllReducePlan, NeverStagesLargeSymmetricBuffers) {
  for (const Link link : {Link::same_gpu, Link::nvlink, Link::pcie, Link::pinned}) {
    for (const std::size_t ranks : {2U, 3U, 8U})
      EXPECT_FALSE(schedule_all_reduce(problem(64 * mib, ranks, link)).plan.staged);
  }
}

TEST(AllReducePlan, KeepsAPipelinesCellsWithinTheCacheHoweverLargeTheMessage) {
  for (const std::size_t ranks : {2U, 4U, 8U}) {
    AllReduceProblem asked = problem(std::size_t{1} << 32, ranks, Link::nvlink, /*direct=*/false);
    asked.staging_slot = 512 * mib / ranks;
    asked.algorithm = Algorithm::pipelined;
    const AllReduceSchedule schedule = schedule_all_reduce(asked);
    const std::size_t share = std::get<Slices>(schedule.cut).pipeline.share;
    EXPECT_LE(share * kernel::Pipeline::cells * (ranks - 1) * static_cast<unsigned>(schedule.plan.blocks), 10 * mib);
  }
}

std::vector<RankProfile> ranks_on(std::initializer_list<std::pair<const char*, const char*>> processes_and_gpus) {
  std::vector<RankProfile> ranks;
  for (const auto& [process, gpu] : processes_and_gpus)
    ranks.push_back({.process = process, .gpu = gpu, .multiprocessors = 132});
  return ranks;
}

constexpr CudaSettings good{.connections = 32, .launches_block = false, .loads_lazily = false};

TEST(Layout, DividesASharedGpuAndKnowsGpusByUuid) {
  EXPECT_EQ(block_budget(ranks_on({{"p", "A"}, {"q", "B"}})), 132);
  EXPECT_EQ(block_budget(ranks_on({{"p", "A"}, {"q", "B"}, {"r", "B"}})), 64);
  auto crowded = ranks_on({{"p", "A"}, {"q", "A"}, {"r", "A"}});
  for (RankProfile& rank : crowded) rank.multiprocessors = 6;
  expect_error<InvalidArgument>([&] { block_budget(crowded); }, {"3 ranks share a GPU that has room for 2"});
}

TEST(Layout, LeavesALateRankRoomForACluster) {
  EXPECT_EQ(blocks_that_leave_room(132, 4), 25);
  EXPECT_EQ(blocks_that_leave_room(132, 8), 10);
  EXPECT_EQ(blocks_that_leave_room(16, 2), 1);
}

TEST(Layout, WarnsOnceOfProcessesThatWouldTakeTurns) {
  auto ranks = ranks_on({{"p", "A"}, {"q", "B"}, {"r", "B"}});
  EXPECT_THAT(check_sharing(ranks, 0, good), ElementsAre());
  EXPECT_THAT(check_sharing(ranks, 1, good), ElementsAre(HasSubstr("start MPS")));
  EXPECT_THAT(check_sharing(ranks, 2, good), ElementsAre());
  EXPECT_TRUE(take_turns(ranks));
  ranks[1].under_mps = ranks[2].under_mps = true;
  EXPECT_THAT(check_sharing(ranks, 1, good), ElementsAre());
  EXPECT_FALSE(take_turns(ranks));
}

TEST(Layout, BlamesTheWorkQueuesOnlyIfTheyAreFew) {
  EXPECT_STREQ(hint_on_work_queues(std::nullopt, false), "");
  EXPECT_STREQ(hint_on_work_queues(8, true), "");
  EXPECT_THAT(hint_on_work_queues(std::nullopt, true), HasSubstr("CUDA_DEVICE_MAX_CONNECTIONS=8"));
  EXPECT_THAT(hint_on_work_queues(1, false), HasSubstr("use requests"));
}

TEST(Layout, SaysWhatThreadsOnOneGpuNeed) {
  const auto ranks = ranks_on({{"p", "A"}, {"p", "A"}, {"p", "A"}, {"p", "B"}});
  EXPECT_THAT(check_sharing(ranks, 0, good), ElementsAre());
  EXPECT_THAT(check_sharing(ranks, 0, {4, false, true}),
              ElementsAre(HasSubstr("CUDA_DEVICE_MAX_CONNECTIONS=32"), HasSubstr("CUDA_MODULE_LOADING=EAGER")));
  expect_error<InvalidArgument>([&] { check_sharing(ranks, 1, {2, false, false}); },
                                {"CUDA_DEVICE_MAX_CONNECTIONS=32"});
  expect_error<InvalidArgument>([&] { check_sharing(ranks, 1, {32, true, false}); }, {"unset CUDA_LAUNCH_BLOCKING"});
  EXPECT_THAT(check_sharing(ranks, 3, {1, true, true}), ElementsAre());
}

}  // namespace
}  // namespace peerheap::ops
