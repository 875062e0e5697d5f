#include "ops/all_reduce/plan.hpp"

#include <algorithm>

#include "base/algorithms.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "ops/all_reduce/kernels.hpp"
#include "ops/common/pipeline_plan.hpp"
#include "ops/common/shares.hpp"
#include "ops/reduce_scatter/kernels.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::ops {
namespace {

using kernel::AllReduceKernels;

/// An algorithm in numbers. Traffic is in multiples of the message, for one rank.
struct Counts {
  AllReduceKernel kernel;
  bool staged = true;
  bool sends_packets = false;
  std::size_t slices = 1;  // that a piece is cut into
  std::size_t room;        // for one slice
  double hops = 1;         // these as in tuning::Traffic
  int fences = 0;
  double sent;
  double read_back = 0;
  double moved;
};

double others(const AllReduceProblem& problem) { return static_cast<double>(problem.ranks - 1); }

Counts count_push(const AllReduceProblem& problem) {
  return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReducePush>,
          .sends_packets = true,
          .room = problem.inbox_slot / 2,
          .sent = 2 * others(problem),
          .moved = 0};
}

Counts count_one_shot(const AllReduceProblem& problem) {
  if (problem.readable) {
    return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReduceDirect>,
            .staged = false,
            .room = byte_limit,
            .hops = 2.5,
            .fences = problem.link == Link::pinned ? 1 : 0,
            .sent = others(problem),
            .read_back = others(problem),
            .moved = others(problem) + 2};
  }
  return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReduceOneShot>,
          .room = problem.staging_slot,
          .hops = 2,
          .fences = 1,
          .sent = others(problem),
          .read_back = others(problem),
          .moved = (3 * others(problem)) + 2};
}

Counts count_two_shot(const AllReduceProblem& problem) {
  const auto ranks = static_cast<double>(problem.ranks);
  const double sent = 2 * others(problem) / ranks;
  if (problem.direct) {
    return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReduceDirect>,
            .staged = false,
            .slices = problem.ranks,
            .room = byte_limit,
            .hops = 3,
            .fences = problem.link == Link::pinned ? 2 : 1,
            .sent = sent,
            .moved = 2};
  }
  return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReduceTwoShot>,
          .slices = problem.ranks,
          .room = problem.staging_slot,
          .hops = 3,
          .fences = 2,
          .sent = sent,
          .read_back = sent / 2,
          .moved = 1 + (2 / ranks) + (2 * sent)};
}

tuning::Traffic traffic(const AllReduceProblem& problem, const Counts& counts, const AllReducePlan& plan) {
  const auto times = [&](double count) { return static_cast<std::size_t>(count * static_cast<double>(problem.bytes)); };
  tuning::Traffic all = counts.sends_packets ? tuning::push_traffic(problem.link, problem.bytes, problem.ranks - 1,
                                                                    /*serves_all=*/true, plan.blocks)
                                             : tuning::Traffic{.hops = counts.hops,
                                                               .fences = counts.fences,
                                                               .sent = plan.bytes_sent,
                                                               .read_back = times(counts.read_back),
                                                               .blocks = plan.blocks};
  all.launches = plan.launches;
  all.moved = times(counts.moved);
  return all;
}

template <Counts (*count)(const AllReduceProblem&)>
AllReduceSchedule in_pieces(const AllReduceProblem& problem, Algorithm algorithm) {
  const Counts counts = count(problem);
  const tuning::LinkCosts& costs = tuning::costs_of(problem.link);
  const Shares shares = Shares::of(problem.bytes, counts.slices, counts.room, problem.block_cap,
                                   counts.staged ? costs.share : costs.direct_share);
  const std::size_t lanes = counts.sends_packets ? shares.bytes / kernel::packet_payload
                                                 : shares.bytes / 16 * (counts.staged ? problem.ranks : 1);
  const AllReducePlan plan{algorithm, shares.blocks, counts.staged, shares.launches,
                           static_cast<std::size_t>(counts.sent * static_cast<double>(problem.bytes))};
  return {plan, Pieces{shares.bytes, shares.whole, shares.last}, tuning::threads_for(lanes), counts.kernel,
          tuning::microseconds(problem.link, problem.speed, traffic(problem, counts, plan))};
}

kernel::KernelId ring_kernel(DataType type, ReduceOp op, int /*ranks*/) {
  return AllReduceKernels::reducing_id<kernel::AllReduceRing>(type, op, 2);
}

/// The root of a reduce receives the message once: it reduces all of it if it has one peer, and else none.
AllReduceSchedule in_a_pipeline(const AllReduceProblem& problem, Algorithm algorithm) {
  const bool ring = algorithm == Algorithm::ring && problem.ranks > 1;
  const bool to_root = problem.to_root && !ring && problem.ranks > 1;
  const std::size_t slice = slice_of(problem.bytes, problem.ranks - (to_root ? 1 : 0));
  const std::size_t sent = to_root ? problem.bytes : 2 * (problem.bytes - (problem.bytes / problem.ranks));
  const int stages = to_root && problem.ranks == 2 ? 2 : 3;
  const PipelinePlan plan = PipelinePlan::of(problem, slice,
                                             {.stages = ring ? (2 * static_cast<int>(problem.ranks)) - 1 : stages,
                                              .sent = sent,
                                              .moved = (static_cast<unsigned>(stages - 1) * problem.bytes) + (2 * sent),
                                              .to_next_only = ring,
                                              .has_root = to_root});
  return {{ring ? Algorithm::ring : Algorithm::pipelined, plan.blocks, true, 1, sent},
          Slices{slice, plan.pipeline},
          kernel::block_threads,
          ring ? &ring_kernel : &kernel::ReduceScatterKernels::reducing_id<kernel::PipelinedReduce>,
          plan.microseconds};
}

struct Variant {
  Algorithm algorithm;
  AllReduceSchedule (*schedule)(const AllReduceProblem& problem, Algorithm algorithm);
};

constexpr auto variants = std::to_array<Variant>({{Algorithm::push, in_pieces<count_push>},
                                                  {Algorithm::one_shot, in_pieces<count_one_shot>},
                                                  {Algorithm::two_shot, in_pieces<count_two_shot>},
                                                  {Algorithm::pipelined, in_a_pipeline},
                                                  {Algorithm::ring, in_a_pipeline}});

bool is_candidate(const AllReduceProblem& problem, const Variant& variant) {
  if (variant.algorithm == problem.algorithm) return true;
  // A root that reduces all of it saves bytes on the link. With no link, sharing the work is faster.
  if (variant.schedule == in_a_pipeline && problem.to_root && problem.ranks == 2 && problem.link == Link::same_gpu)
    return false;
  // The ring avoids a collapse of PCIe between GPUs, which symmetric buffers suffer too.
  const bool direct = problem.direct && (variant.algorithm != Algorithm::ring || problem.link == Link::pinned);
  if (variant.schedule == in_a_pipeline && !may_choose_pipelines(problem.link, direct)) return false;
  return order_of(variant.algorithm) == ReduceOrder::any ? problem.may_reorder
                                                         : problem.algorithm == Algorithm::automatic;
}

}  // namespace

AllReduceSchedule schedule_all_reduce(const AllReduceProblem& problem) {
  std::optional<AllReduceSchedule> best;
  for (const Variant& variant : variants) {
    if (!is_candidate(problem, variant)) continue;
    const AllReduceSchedule schedule = variant.schedule(problem, variant.algorithm);
    if (!best || schedule.microseconds < best->microseconds) best = schedule;
  }
  if (!best) throw InvalidArgument(text("all_reduce has no algorithm ", to_string(problem.algorithm)));
  return *best;
}

}  // namespace peerheap::ops
