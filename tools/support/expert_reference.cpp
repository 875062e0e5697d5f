#include "support/expert_reference.hpp"

#include <algorithm>
#include <cstring>

#include "base/sizes.hpp"
#include "support/rng.hpp"

namespace peerheap::support {

ExpertReference::ExpertReference(const ExpertOptions& options, std::vector<Ids> ids, std::uint64_t seed)
    : options_(options),
      top_k_(static_cast<std::size_t>(options.top_k)),
      ids_(std::move(ids)),
      seed_(seed * rank_limit) {}

ExpertReference::Ids ExpertReference::distinct_ids(const ExpertOptions& options, std::size_t tokens,
                                                   std::uint64_t seed) {
  Rng rng(seed);
  Ids ids;
  for (std::size_t token = 0; token < tokens; ++token) {
    for (int k = 0; k < options.top_k;) {
      const int expert = rng.below(options.num_experts);
      if (k < options.num_experts && std::find(ids.end() - k, ids.end(), expert) != ids.end()) continue;
      ids.push_back(expert);
      ++k;
    }
  }
  return ids;
}

ExpertReference::Ids ExpertReference::any_ids(const ExpertOptions& options, std::size_t tokens, std::uint64_t seed) {
  Rng rng(seed);
  Ids ids(tokens * static_cast<unsigned>(options.top_k));
  for (std::int32_t& id : ids) id = rng.one_in(6) ? -1 : rng.below(options.num_experts);
  return ids;
}

Bytes ExpertReference::tokens(int rank) const {
  return Sample::alone(options_.type, ids(rank).size() / top_k_ * options_.hidden, seed_ + static_cast<unsigned>(rank))
      .input;
}

std::vector<float> ExpertReference::weights(int rank) const {
  const auto values = to_doubles(
      DataType::float32, random_values(DataType::float32, ids(rank).size(), ~seed_ - static_cast<unsigned>(rank)));
  return {values.begin(), values.end()};
}

ExpertReference::Arrived ExpertReference::dispatched(const Experts& plan, std::byte filler) const {
  const std::size_t row_bytes = options_.hidden * size_of(options_.type);
  std::vector<Bytes> sources(ids_.size());
  for (int source = 0; Bytes& rows : sources) rows = tokens(source++);
  Arrived arrived{Bytes(plan.rows() * row_bytes, filler), {}, {}};
  std::size_t row = 0;
  for (int local = 0; local < plan.local_experts(); ++local) {
    if (options_.layout == ExpertLayout::padded) row = static_cast<unsigned>(local) * plan.capacity();
    const std::size_t first = row;
    for (std::size_t source = 0; source < ids_.size(); ++source) {
      for (std::size_t choice = 0; choice < ids_[source].size(); ++choice) {
        if (ids_[source][choice] == plan.first_expert() + local)
          std::memcpy(&arrived.tokens.at(row++ * row_bytes), &sources[source][choice / top_k_ * row_bytes], row_bytes);
      }
    }
    arrived.counts.push_back(static_cast<std::int32_t>(row - first));
    for (; (row - first) % options_.alignment != 0; ++row)
      std::memset(&arrived.tokens.at(row * row_bytes), 0, row_bytes);
    arrived.offsets.push_back(static_cast<std::int32_t>(row));
  }
  return arrived;
}

Bytes ExpertReference::combined(int rank, bool odd_ones_negate) const {
  std::vector<double> values = to_doubles(options_.type, tokens(rank));
  const std::vector<float> factors = weights(rank);
  const Ids& own = ids(rank);
  for (std::size_t i = 0; i < values.size(); ++i) {
    float sum = 0;
    for (std::size_t k = 0, choice = i / options_.hidden * top_k_; k < top_k_; ++k, ++choice) {
      const float sign = odd_ones_negate && own[choice] % 2 != 0 ? -1 : 1;
      const volatile float product = sign * static_cast<float>(values[i]) * factors[choice];  // so it is rounded
      if (own[choice] >= 0) sum += product;
    }
    values[i] = sum;
  }
  return from_doubles(options_.type, values);
}

}  // namespace peerheap::support
