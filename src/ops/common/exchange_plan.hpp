// How a collective that moves a segment between each pair of ranks is run. Pure logic, and the same on all ranks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernel/rounds.hpp"
#include "ops/common/pipeline_plan.hpp"
#include "peerheap/algorithm.hpp"
#include "tuning/cost_model.hpp"

namespace peerheap::ops {

struct ExchangeProblem {
  std::size_t longest;  // segment
  std::size_t ranks;
  std::size_t block_cap;
  std::size_t inbox_slot;
  std::size_t staging_slot;
  bool direct;
  Link link;
  tuning::LinkSpeed speed;
  Algorithm algorithm;        // one that all-gather has
  bool same_for_all = false;  // then `one_shot` stages it once, and the receivers fetch it
  bool one_sender = false;
  bool reduces = false;
  bool can_push = true;
};

struct ExchangePlan {
  Algorithm algorithm;
  int blocks;
  int threads;
  std::uint32_t pieces;  // these two for `push`
  std::uint32_t piece_bytes;
  kernel::Rounds rounds;  // for `one_shot`
  std::size_t bytes_sent;
  double microseconds;
  kernel::Pipeline pipeline{};  // for `pipelined`
};

ExchangePlan plan_exchange(const ExchangeProblem& problem);

/// The most blocks that a staging slot has room for.
inline std::size_t blocks_for_slot(std::size_t staging_slot) { return staging_slot / 2 / kernel::share_grain; }

}  // namespace peerheap::ops
