#include "ops/all_reduce_plan.hpp"

#include <algorithm>

#include "ops/shares.hpp"
#include "os/sizes.hpp"
#include "protocol/all_reduce_args.hpp"

namespace peerheap::ops {
namespace {

/// An algorithm in numbers. Traffic is in multiples of the message, for one rank.
struct Counts {
  Algorithm algorithm;
  bool staged;
  std::size_t slices;  // that a piece is cut into
  std::size_t room;    // for one slice
  int hops;            // in sequence
  int fences;
  double sent;
  double moved;  // loaded or stored, locally or not
};

Counts count(const AllReduceProblem& problem, Algorithm algorithm) {
  const auto ranks = static_cast<double>(problem.ranks);
  const double others = ranks - 1;
  if (algorithm == Algorithm::push) return {algorithm, true, 1, problem.inbox_slot / 2, 1, 0, 2 * others, 2};
  if (algorithm == Algorithm::one_shot)
    return {algorithm, true, 1, problem.staging_slot, 1, 1, others, (2 * others) + ranks + 1};
  const double sent = 2 * others / ranks;
  const int opening_fences = problem.link == Link::pinned ? 1 : 0;
  if (problem.direct) return {algorithm, false, problem.ranks, byte_limit, 3, 1 + opening_fences, sent, 2};
  return {algorithm, true, problem.ranks, problem.staging_slot, 3, 2, sent, 1 + (2 / ranks) + (2 * sent)};
}

AllReduceSchedule cut_up(const AllReduceProblem& problem, const Counts& counts) {
  const Shares shares = Shares::of(problem.bytes, counts.slices, counts.room, problem.block_cap, problem.link);
  const bool push = counts.algorithm == Algorithm::push;
  const std::size_t lanes =
      push ? shares.bytes / protocol::packet_payload : shares.bytes / 16 * (counts.staged ? problem.ranks : 1);
  return {{counts.algorithm, shares.blocks, counts.staged, shares.launches,
           static_cast<std::size_t>(counts.sent * static_cast<double>(problem.bytes))},
          shares.bytes,
          shares.whole,
          shares.last,
          threads_for(lanes)};
}

Traffic traffic(const AllReduceProblem& problem, const Counts& counts, const AllReducePlan& plan) {
  const auto bytes = static_cast<double>(problem.bytes);
  // Each thread's first packet travels while other latencies pass. Later ones cost about three times as much.
  const double overlapped =
      std::min(bytes, static_cast<double>(protocol::packet_payload * protocol::block_threads) * plan.blocks);
  const double weighted = counts.algorithm == Algorithm::push ? overlapped + (3 * (bytes - overlapped)) : 0;
  return {plan.launches,
          counts.hops,
          counts.fences,
          plan.bytes_sent,
          static_cast<std::size_t>(counts.moved * bytes),
          static_cast<std::size_t>(counts.sent * weighted / sizeof(protocol::WordPair)),
          plan.blocks};
}

}  // namespace

AllReduceSchedule schedule_all_reduce(const AllReduceProblem& problem) {
  if (problem.algorithm != Algorithm::automatic) return cut_up(problem, count(problem, problem.algorithm));
  AllReduceSchedule best{};
  double least = 0;
  for (const Algorithm algorithm : {Algorithm::push, Algorithm::one_shot, Algorithm::two_shot}) {
    const Counts counts = count(problem, algorithm);
    const AllReduceSchedule schedule = cut_up(problem, counts);
    if (const double cost = microseconds(problem.link, traffic(problem, counts, schedule.plan));
        algorithm == Algorithm::push || cost < least) {
      best = schedule;
      least = cost;
    }
  }
  return best;
}

}  // namespace peerheap::ops
