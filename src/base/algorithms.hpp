// The table of algorithms. The checks, the tuning file, the command line and the Python package all go by it.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "base/operations.hpp"
#include "peerheap/algorithm.hpp"

namespace peerheap {

class OperationSet {
 public:
  constexpr OperationSet(std::initializer_list<Operation> operations) {
    for (const Operation operation : operations) bits_ |= bit(operation);
  }

  [[nodiscard]] constexpr bool contains(Operation operation) const { return (bits_ & bit(operation)) != 0; }

 private:
  static constexpr std::uint64_t bit(Operation operation) { return std::uint64_t{1} << static_cast<int>(operation); }

  std::uint64_t bits_ = 0;
};

struct AlgorithmInfo {
  Algorithm value;
  const char* name;
  OperationSet operations;  // that have it; `reduce` and the fused RMSNorm have those of all-reduce
  bool reorders = false;    // and so needs ReduceOrder::any
};

template <>
inline constexpr auto table_of<Algorithm> = [] {
  using enum Operation;
  return std::to_array<AlgorithmInfo>({
      {Algorithm::automatic, "automatic", {}},
      {Algorithm::push, "push", {all_reduce, all_gather, reduce_scatter, broadcast, all_to_all, halo_exchange}},
      {Algorithm::one_shot,
       "one_shot",
       {all_reduce, all_gather, reduce_scatter, broadcast, all_to_all, all_to_all_with_splits, halo_exchange}},
      {Algorithm::two_shot, "two_shot", {all_reduce, broadcast}},
      {Algorithm::pipelined, "pipelined", {all_reduce, all_gather, reduce_scatter, broadcast, all_to_all}},
      {Algorithm::ring, "ring", {all_reduce}, /*reorders=*/true},
  });
}();

/// Every operation accepts `automatic`.
constexpr bool accepts(Operation operation, Algorithm algorithm, ReduceOrder order = ReduceOrder::by_rank) {
  const AlgorithmInfo* row = row_of(algorithm);
  return algorithm == Algorithm::automatic ||
         (row != nullptr && row->operations.contains(operation) && (!row->reorders || order == ReduceOrder::any));
}

/// The strictest order that a known algorithm keeps.
constexpr ReduceOrder order_of(Algorithm algorithm) {
  return row_of(algorithm)->reorders ? ReduceOrder::any : ReduceOrder::by_rank;
}

/// Without `automatic`.
inline std::vector<Algorithm> algorithms_of(Operation operation, ReduceOrder order = ReduceOrder::by_rank) {
  std::vector<Algorithm> algorithms = values_of<Algorithm>();
  std::erase_if(algorithms, [&](Algorithm it) { return it == Algorithm::automatic || !accepts(operation, it, order); });
  return algorithms;
}

}  // namespace peerheap
