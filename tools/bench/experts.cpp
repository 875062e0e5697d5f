#include <algorithm>

#include "base/text.hpp"
#include "bench/race.hpp"
#include "ops/experts/plan.hpp"
#include "support/expert_reference.hpp"

namespace peerheap::tool {
namespace {

using support::ExpertReference;

/// The experts return their rows as they are, so the result of the pair checks both calls.
Row race_pair(const Track& track, std::size_t tokens, int max_blocks) {
  const ExpertShape& shape = track.options.expert_shape;
  const int me = track.comm.rank();
  ExpertOptions options{shape.experts, shape.top_k, shape.hidden, tokens, track.type};
  options.max_blocks = max_blocks;
  std::vector<ExpertReference::Ids> ids(static_cast<std::size_t>(track.comm.size()));
  for (std::uint64_t seed = 0; auto& of_rank : ids) of_rank = ExpertReference::distinct_ids(options, tokens, seed++);

  // Just enough capacity, since room for any routing would not fit a GPU that ranks share.
  const kernel::experts::Owners owners{static_cast<unsigned>(shape.experts / track.comm.size()),
                                       static_cast<unsigned>(shape.experts % track.comm.size())};
  std::vector<std::size_t> received(ids.size());
  std::size_t rows_sent = 0;
  for (int source = 0; const auto& of_rank : ids) {
    kernel::RankMask reached = 0;
    for (std::size_t choice = 0; choice < of_rank.size(); ++choice) {
      const auto owner = static_cast<int>(owners.of(static_cast<unsigned>(of_rank[choice])));
      if (choice % static_cast<unsigned>(shape.top_k) == 0) reached = 0;
      ++received[static_cast<std::size_t>(owner)];
      const bool sends_token =
          source == me && !kernel::has(std::exchange(reached, reached | (kernel::RankMask{1} << owner)), owner);
      rows_sent += source != owner && (sends_token || owner == me) ? 1 : 0;
    }
    ++source;
  }
  options.capacity = std::ranges::max(received);

  detail::ExpertPlan plan(detail::context_of(track.comm), options);
  support::Processor& processor = track.processor;
  const std::size_t row_bytes = shape.hidden * size_of(track.type);
  const auto array = [&](std::size_t count, DataType type) {
    return ArrayRef(processor.allocate(count * size_of(type)), count, type);
  };
  const auto int32s = [&](std::size_t count) { return array(count, DataType::int32); };
  const ArrayRef x = array(tokens * shape.hidden, track.type);
  const ArrayRef y = array(x.count(), track.type);
  const ArrayRef choices = int32s(ids.front().size());
  const ArrayRef weights = array(choices.count(), DataType::float32);
  const Routed routed{array(plan.rows() * shape.hidden, track.type), int32s(plan.local_experts()),
                      int32s(plan.local_experts()), int32s(plan.route_size())};
  processor.write(choices.data(), ids[static_cast<std::size_t>(me)]);

  // The reference is slow for many tokens, so there are two samples, which take turns.
  const std::array references{ExpertReference(options, ids, 1), ExpertReference(options, ids, 2)};
  const std::array samples{support::Sample{references[0].tokens(me), references[0].combined(me)},
                           support::Sample{references[1].tokens(me), references[1].combined(me)}};
  const auto sample = [&](std::uint64_t seed) {
    processor.write(weights.data(), references.at(seed % 2).weights(me));
    return samples.at(seed % 2);
  };
  const double microseconds = track.stopwatch.measure(
      {track.type, x.data(), y.data(), sample, [&] {
         plan.run(DispatchArrays{x, choices, routed}, ops::Half::both, processor.stream());
         plan.run(CombineArrays{routed.route, routed.tokens, weights, y}, ops::Half::both, processor.stream());
       }});

  // Of the plain copies, only the first row is checked.
  const std::size_t payload = choices.count() * row_bytes;
  std::byte* from = processor.allocate(payload);
  std::byte* to = processor.allocate(payload);
  const auto few = [&](std::uint64_t seed) { return support::Sample::alone(track.type, shape.hidden, seed); };
  const double copies =
      2 * track.stopwatch.measure({track.type, from, to, few, [&] { processor.enqueue_copy(to, from, payload); }});
  return {tokens * row_bytes,
          "ordinary",
          "push",
          static_cast<int>(plan.blocks()),
          rows_sent * row_bytes,
          microseconds,
          std::nullopt,
          CaseFigures{text(tokens, tokens == 1 ? " token" : " tokens"), 2 * payload, plan.workspace_bytes(), copies}};
}

}  // namespace

std::vector<Row> race_experts(const Track& track) {
  std::vector<Row> rows;
  for (const std::size_t tokens : track.options.expert_shape.tokens) {
    for (const int max_blocks : track.options.max_blocks) rows.push_back(race_pair(track, tokens, max_blocks));
  }
  return rows;
}

}  // namespace peerheap::tool
