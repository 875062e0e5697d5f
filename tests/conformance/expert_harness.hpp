#pragma once

#include "conformance/harness.hpp"
#include "support/expert_reference.hpp"

namespace peerheap::test {

using support::ExpertReference;
using Routing = std::vector<ExpertReference::Ids>;

/// A plan with its arrays. Those of rows have guards around them, and lie `offset` bytes from an aligned address.
class ExpertLayer {
 public:
  ExpertLayer(Rank& rank, const ExpertOptions& given, std::size_t offset = 0)
      : options(given),
        plan(rank.comm, options),
        rank_(rank),
        offset_(offset),
        row_bytes_(options.hidden * size_of(options.type)),
        inputs_(rank, (options.max_tokens * row_bytes_) + offset, false),
        rows_(rank, (plan.rows() * row_bytes_) + offset, false),
        outputs_(rank, (options.max_tokens * row_bytes_) + offset, false),
        ids_(rank.ordinary<std::int32_t>(options.max_tokens * static_cast<unsigned>(options.top_k))),
        weights_(rank.ordinary<float>(ids_.size())) {
    const auto local = static_cast<std::size_t>(plan.local_experts());
    there.routed = {{},
                    rank.ordinary<std::int32_t>(local),
                    rank.ordinary<std::int32_t>(local),
                    rank.ordinary<std::int32_t>(plan.route_size())};
  }

  /// The arrays keep their addresses, so a graph can be replayed with as many tokens.
  void load(const ExpertReference& reference) {
    const Bytes tokens = reference.tokens(rank_.me);
    const std::size_t choices = reference.ids(rank_.me).size();
    const auto rows = [&](Arena& arena, const Bytes& values) {
      return ArrayRef(arena.place(values, offset_), values.size() / size_of(options.type), options.type);
    };
    rank_.processor.write(ids_.data(), reference.ids(rank_.me));
    rank_.processor.write(weights_.data(), reference.weights(rank_.me));
    there.input = rows(inputs_, tokens);
    there.expert_ids = ids_.first(choices);
    there.routed.tokens = rows(rows_, untouched(plan.rows() * row_bytes_));
    back = {there.routed.route, there.routed.tokens, weights_.first(choices), rows(outputs_, untouched(tokens.size()))};
  }

  [[nodiscard]] std::vector<std::int32_t> numbers(const ArrayRef& array) const {
    return rank_.processor.read(static_cast<const std::int32_t*>(array.data()), array.count());
  }

  void expect_dispatched(const ExpertReference& reference) {
    const auto expected = reference.dispatched(plan, untouched(1).front());
    EXPECT_EQ(numbers(there.routed.offsets), expected.offsets);
    EXPECT_EQ(numbers(there.routed.counts), expected.counts);
    EXPECT_TRUE(same_values(options.type, expected.tokens, rows()));
  }

  /// Runs the experts on the host: those with odd numbers negate their rows.
  void negate_odd_experts() {
    Bytes values = rows();
    const auto ends = numbers(there.routed.offsets);
    const auto counts = numbers(there.routed.counts);
    for (std::size_t local = 0; local < ends.size(); ++local) {
      if ((plan.first_expert() + static_cast<int>(local)) % 2 == 0) continue;
      const auto end = static_cast<std::size_t>(ends[local]);
      const std::size_t begin = end - round_up(static_cast<std::size_t>(counts[local]), options.alignment);
      for (std::size_t at = begin * row_bytes_; at < end * row_bytes_; at += size_of(options.type))
        values[at + size_of(options.type) - 1] ^= std::byte{0x80};
    }
    rows_.place(values, offset_);
  }

  Bytes rows() { return rows_.take(); }
  Bytes output() { return outputs_.take(); }

  const ExpertOptions options;
  Experts plan;
  DispatchArrays there{};
  CombineArrays back{};

 private:
  Rank& rank_;
  std::size_t offset_;
  std::size_t row_bytes_;
  Arena inputs_;
  Arena rows_;
  Arena outputs_;
  std::span<std::int32_t> ids_;
  std::span<float> weights_;
};

/// Rank r has `tokens(r)` tokens.
inline Routing any_routing(const Rank& rank, const ExpertOptions& options,
                           const std::function<std::size_t(std::size_t)>& tokens, std::uint64_t seed = 0) {
  Routing routing(static_cast<std::size_t>(rank.size));
  for (std::size_t r = 0; r < routing.size(); ++r)
    routing[r] = ExpertReference::any_ids(options, tokens(r), (seed * rank_limit) + r);
  return routing;
}

}  // namespace peerheap::test
