// Which algorithm an all-reduce takes, and how it is cut up. Pure logic, and the same on all ranks for the same call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernel/kernel_id.hpp"
#include "kernel/pipeline.hpp"
#include "peerheap/all_reduce.hpp"
#include "tuning/cost_model.hpp"

namespace peerheap {

/// How a call would run.
struct AllReducePlan {
  Algorithm algorithm;
  int blocks;
  bool staged;             ///< whether the data passes through the workspace
  std::size_t launches;    ///< more than 1 if the message is larger than the workspace, unless it is a pipeline
  std::size_t bytes_sent;  ///< by one rank to all others together, with flags that travel inside the data
};

/// Checks the arguments as `all_reduce` does and says what it would do. Local.
AllReducePlan plan_all_reduce(const Communicator& comm, ConstArrayRef input, ArrayRef output,
                              const AllReduceOptions& options = {});

}  // namespace peerheap

namespace peerheap::ops {

struct AllReduceProblem {
  std::size_t bytes;
  std::size_t ranks;
  std::size_t block_cap;
  std::size_t inbox_slot;
  std::size_t staging_slot;
  bool direct;    // whether peers can reach both arrays, at aligned addresses
  bool readable;  // the same for the input alone, which the call does not overwrite
  Link link;
  tuning::LinkSpeed speed;
  Algorithm algorithm;
  bool may_reorder = false;  // then a ring is taken in place of `algorithm` if it is cheaper
  bool to_root = false;      // only one rank gets the result

  bool operator==(const AllReduceProblem&) const = default;
};

using AllReduceKernel = kernel::KernelId (*)(DataType type, ReduceOp op, int ranks);

/// The kernel takes a kernel::AllReduceArgs.
struct Pieces {
  std::uint32_t share;
  std::uint32_t whole_shares;
  std::uint32_t last_share;
};

/// Each rank completes one slice.
struct Slices {
  std::size_t bytes;
  kernel::Pipeline pipeline;
};

struct AllReduceSchedule {
  AllReducePlan plan;
  std::variant<Pieces, Slices> cut;
  int threads;
  AllReduceKernel kernel;
  double microseconds;
};

AllReduceSchedule schedule_all_reduce(const AllReduceProblem& problem);

}  // namespace peerheap::ops
