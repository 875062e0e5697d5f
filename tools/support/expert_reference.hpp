// Random tokens and routing that any rank can make for any other, and what dispatch and combine must give for them.
#pragma once

#include "peerheap/experts.hpp"
#include "support/reference.hpp"

namespace peerheap::support {

class ExpertReference {
 public:
  using Ids = std::vector<std::int32_t>;

  /// `ids` has each rank's routing.
  ExpertReference(const ExpertOptions& options, std::vector<Ids> ids, std::uint64_t seed);

  /// As a router's top-k would give them: no expert twice, as far as there are enough.
  static Ids distinct_ids(const ExpertOptions& options, std::size_t tokens, std::uint64_t seed);

  /// With -1 and repeats among them.
  static Ids any_ids(const ExpertOptions& options, std::size_t tokens, std::uint64_t seed);

  [[nodiscard]] const Ids& ids(int rank) const { return ids_.at(static_cast<std::size_t>(rank)); }
  [[nodiscard]] Bytes tokens(int rank) const;
  [[nodiscard]] std::vector<float> weights(int rank) const;

  struct Arrived {
    Bytes tokens;  // the plan's rows, of which the unused are `filler`
    std::vector<std::int32_t> offsets;
    std::vector<std::int32_t> counts;
  };
  [[nodiscard]] Arrived dispatched(const Experts& plan, std::byte filler) const;

  /// If each expert returns its rows as they are, or negated if `odd_ones_negate` and its number is odd.
  [[nodiscard]] Bytes combined(int rank, bool odd_ones_negate = false) const;

 private:
  ExpertOptions options_;
  std::size_t top_k_;
  std::vector<Ids> ids_;
  std::uint64_t seed_;
};

}  // namespace peerheap::support
