#include "ops/common/exchange_plan.hpp"

#include <algorithm>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::ops {
namespace {

ExchangePlan plan_push(const ExchangeProblem& problem) {
  const std::size_t longest = std::max<std::size_t>(problem.longest, 1);
  const std::size_t pieces = divide_up(longest, problem.inbox_slot / 2);
  const std::size_t piece_bytes = round_up(divide_up(longest, pieces), kernel::share_grain);
  const std::size_t lanes = problem.ranks * round_up(kernel::packets_for(piece_bytes), kernel::warp_size);
  const auto blocks = static_cast<int>(
      std::min(divide_up(lanes * kernel::packet_payload, tuning::costs_of(problem.link).share), problem.block_cap));
  const std::size_t payload = (problem.ranks - 1) * problem.longest;
  tuning::Traffic traffic =
      tuning::push_traffic(problem.link, problem.longest, problem.ranks - 1, problem.reduces, blocks);
  traffic.launches = pieces;
  return {.algorithm = Algorithm::push,
          .blocks = blocks,
          .threads = tuning::threads_for(divide_up(lanes, static_cast<std::size_t>(blocks))),
          .pieces = static_cast<std::uint32_t>(pieces),
          .piece_bytes = static_cast<std::uint32_t>(piece_bytes),
          .rounds = {},
          .bytes_sent = 2 * payload,
          .microseconds = tuning::microseconds(problem.link, problem.speed, traffic)};
}

ExchangePlan plan_one_shot(const ExchangeProblem& problem) {
  const std::size_t blocks =
      std::clamp<std::size_t>(divide_up(problem.longest, tuning::costs_of(problem.link).share), 1,
                              std::min(problem.block_cap, blocks_for_slot(problem.staging_slot)));
  const auto rounds = kernel::Rounds::of(problem.longest, blocks, problem.staging_slot, problem.direct);
  const std::size_t payload = (problem.ranks - 1) * problem.longest;
  const std::size_t staging = problem.same_for_all ? problem.longest : 2 * payload;
  const double staged_hops = problem.reduces ? 2 : 3;
  const std::size_t senders = problem.one_sender ? 1 : problem.ranks;
  const tuning::Traffic traffic{
      .launches = rounds.count,
      .hops = problem.direct ? 2.5 : staged_hops,
      .fences = (problem.direct && problem.link == Link::pinned ? 1 : 0) + (problem.direct && problem.reduces ? 0 : 1),
      // The speed of a link that ranks share is for when all send.
      .sent = problem.one_sender ? payload / static_cast<unsigned>(problem.speed.sharing) : payload,
      .read_back = problem.direct || problem.same_for_all ? 0 : payload,
      .moved = (2 * senders * problem.longest) + (problem.direct || problem.one_sender ? 0 : staging),
      .blocks = static_cast<int>(blocks)};
  return {.algorithm = Algorithm::one_shot,
          .blocks = traffic.blocks,
          .threads = kernel::block_threads,
          .pieces = 1,
          .piece_bytes = 0,
          .rounds = rounds,
          .bytes_sent = payload,
          .microseconds = tuning::microseconds(problem.link, problem.speed, traffic)};
}

ExchangePlan plan_pipelined(const ExchangeProblem& problem) {
  const std::size_t payload = (problem.ranks - 1) * problem.longest;
  const PipelinePlan plan = PipelinePlan::of(
      problem, problem.longest, {.stages = 2, .sent = payload, .moved = (2 * problem.longest) + (4 * payload)});
  return {.algorithm = Algorithm::pipelined,
          .blocks = plan.blocks,
          .threads = kernel::block_threads,
          .pieces = 1,
          .piece_bytes = 0,
          .rounds = {},
          .bytes_sent = plan.bytes_sent,
          .microseconds = plan.microseconds,
          .pipeline = plan.pipeline};
}

bool is_cheaper(const ExchangePlan& first, const ExchangePlan& second) {
  return first.microseconds < second.microseconds;
}

}  // namespace

ExchangePlan plan_exchange(const ExchangeProblem& problem) {
  if (problem.algorithm == Algorithm::push) return plan_push(problem);
  if (problem.algorithm == Algorithm::one_shot) return plan_one_shot(problem);
  if (problem.algorithm == Algorithm::pipelined) return plan_pipelined(problem);
  if (problem.algorithm != Algorithm::automatic)
    throw InvalidArgument(text("an exchange has no algorithm ", to_string(problem.algorithm)));
  ExchangePlan best = plan_one_shot(problem);
  if (may_choose_pipelines(problem.link, problem.direct)) best = std::min(best, plan_pipelined(problem), is_cheaper);
  return problem.can_push ? std::min(plan_push(problem), best, is_cheaper) : best;
}

}  // namespace peerheap::ops
