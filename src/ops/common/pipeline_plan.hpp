// How a pipeline is cut into chunks and shares. Pure logic, and the same on all ranks.
#pragma once

#include <algorithm>

#include "base/sizes.hpp"
#include "kernel/pipeline.hpp"
#include "kernel/rounds.hpp"
#include "tuning/cost_model.hpp"

namespace peerheap::ops {

struct PipelinePlan {
  kernel::Pipeline pipeline;
  int blocks;
  std::size_t bytes_sent;
  double microseconds;

  /// For segments of up to `longest` bytes. `problem` is an ExchangeProblem or an AllReduceProblem.
  template <class Problem>
  static PipelinePlan of(const Problem& problem, std::size_t longest, tuning::PipelineTraffic traffic) {
    constexpr std::size_t grain = kernel::share_grain;
    const tuning::LinkCosts& costs = tuning::costs_of(problem.link);
    const std::size_t segment = std::max<std::size_t>(longest, 1);
    const std::size_t room = problem.staging_slot / kernel::Pipeline::cells;
    const std::size_t blocks = std::min({divide_up(segment, costs.share), problem.block_cap, room / grain});
    const std::size_t in_cache =
        tuning::chunk_of_a_block(problem.link, blocks) * (traffic.has_root ? 2 : 1) / problem.ranks;
    const std::size_t most = std::max(round_down(std::min(room / blocks, in_cache), grain), grain);
    const std::size_t chunks = divide_up(segment, blocks * most);
    const std::size_t share = round_up(divide_up(segment, chunks * blocks), grain);
    traffic.cell_bytes = (traffic.stages > 2 ? kernel::Pipeline::cells : 3) * share * blocks * (problem.ranks - 1);
    return {{static_cast<std::uint32_t>(share), static_cast<std::uint32_t>(chunks)},
            static_cast<int>(blocks),
            traffic.sent,
            tuning::microseconds(problem.link, problem.speed, traffic, chunks, static_cast<int>(blocks))};
  }
};

/// Whether the automatic choice may be a pipeline. A CPU's link is its own copies, so there is nothing to overlap. And
/// buffers that peers reach directly are never staged: on pinned memory that would cross the link twice more.
inline bool may_choose_pipelines(Link link, bool direct) { return link != Link::cpu && !direct; }

/// An array cut into `count` slices of this many bytes has its blocks on different cache lines.
inline std::size_t slice_of(std::size_t bytes, std::size_t count) {
  return round_up(divide_up(bytes, count), kernel::share_grain);
}

}  // namespace peerheap::ops
