#include "ops/all_reduce/plan.hpp"

#include <algorithm>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "ops/all_reduce/kernels.hpp"
#include "ops/common/shares.hpp"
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
  int hops = 1;            // in sequence
  int fences = 0;
  double sent;
  double moved;  // loaded or stored, locally or not
};

double others(const AllReduceProblem& problem) { return static_cast<double>(problem.ranks - 1); }

Counts count_push(const AllReduceProblem& problem) {
  return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReducePush>,
          .sends_packets = true,
          .room = problem.inbox_slot / 2,
          .sent = 2 * others(problem),
          .moved = 2};
}

Counts count_one_shot(const AllReduceProblem& problem) {
  return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReduceOneShot>,
          .room = problem.staging_slot,
          .fences = 1,
          .sent = others(problem),
          .moved = (3 * others(problem)) + 2};
}

Counts count_two_shot(const AllReduceProblem& problem) {
  const auto ranks = static_cast<double>(problem.ranks);
  const double sent = 2 * others(problem) / ranks;
  if (problem.direct) {
    return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReduceTwoShot>,
            .staged = false,
            .slices = problem.ranks,
            .room = byte_limit,
            .hops = 3,
            .fences = problem.link == Link::pinned ? 2 : 1,
            .sent = sent,
            .moved = 2};
  }
  return {.kernel = &AllReduceKernels::reducing_id<kernel::AllReduceTwoShotStaged>,
          .slices = problem.ranks,
          .room = problem.staging_slot,
          .hops = 3,
          .fences = 2,
          .sent = sent,
          .moved = 1 + (2 / ranks) + (2 * sent)};
}

struct Variant {
  Algorithm algorithm;
  Counts (*count)(const AllReduceProblem& problem);
};

constexpr auto variants = std::to_array<Variant>(
    {{Algorithm::push, count_push}, {Algorithm::one_shot, count_one_shot}, {Algorithm::two_shot, count_two_shot}});

AllReduceSchedule cut_up(const AllReduceProblem& problem, Algorithm algorithm, const Counts& counts) {
  const Shares shares = Shares::of(problem.bytes, counts.slices, counts.room, problem.block_cap, problem.link);
  const std::size_t lanes = counts.sends_packets ? shares.bytes / kernel::packet_payload
                                                 : shares.bytes / 16 * (counts.staged ? problem.ranks : 1);
  return {{algorithm, shares.blocks, counts.staged, shares.launches,
           static_cast<std::size_t>(counts.sent * static_cast<double>(problem.bytes))},
          shares.bytes,
          shares.whole,
          shares.last,
          tuning::threads_for(lanes),
          counts.kernel};
}

tuning::Traffic traffic(const AllReduceProblem& problem, const Counts& counts, const AllReducePlan& plan) {
  const auto bytes = static_cast<double>(problem.bytes);
  // Each thread's first packet travels while other latencies pass. Later ones cost about three times as much.
  const double overlapped =
      std::min(bytes, static_cast<double>(kernel::packet_payload * kernel::block_threads) * plan.blocks);
  const double weighted = counts.sends_packets ? overlapped + (3 * (bytes - overlapped)) : 0;
  return {plan.launches,
          counts.hops,
          counts.fences,
          plan.bytes_sent,
          static_cast<std::size_t>(counts.moved * bytes),
          static_cast<std::size_t>(counts.sent * weighted / sizeof(kernel::WordPair)),
          plan.blocks};
}

}  // namespace

AllReduceSchedule schedule_all_reduce(const AllReduceProblem& problem) {
  std::optional<AllReduceSchedule> best;
  double least = 0;
  for (const auto& [algorithm, count] : variants) {
    if (problem.algorithm != Algorithm::automatic && problem.algorithm != algorithm) continue;
    const Counts counts = count(problem);
    const AllReduceSchedule schedule = cut_up(problem, algorithm, counts);
    if (const double cost = tuning::microseconds(problem.link, traffic(problem, counts, schedule.plan));
        !best || cost < least) {
      best = schedule;
      least = cost;
    }
  }
  if (!best) throw InvalidArgument(text("all_reduce has no algorithm ", to_string(problem.algorithm)));
  return *best;
}

}  // namespace peerheap::ops
