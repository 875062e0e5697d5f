// Where a communicator's ranks run, and what follows from that. Pure logic, on what the ranks have told each other.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "peerheap/options.hpp"

namespace peerheap::runtime {

/// What one rank says of itself.
struct RankProfile {
  Memory memory = Memory::host;
  std::size_t workspace_bytes = 0;
  int max_blocks = 0;
  std::string process{};
  std::string gpu{};  // its UUID, since ordinals differ between processes; empty on the CPU
  int multiprocessors = 0;
  bool under_mps = false;

  [[nodiscard]] std::string encode() const;
  static RankProfile decode(std::string_view bytes);
};

/// How many ranks of the whole job are beside this one, itself included.
struct Neighbours {
  int in_process = 1;
  int on_gpu = 1;
  int in_context = 1;  // both

  static Neighbours of(std::span<const RankProfile> ranks, int rank);
};

/// Throws Mismatch if a peer was given other options than this rank.
void check_same_options(std::span<const RankProfile> ranks, int rank);

/// Whether any processes share a GPU without MPS, so that their kernels do not run at once.
bool take_turns(std::span<const RankProfile> ranks);

/// The most blocks that every rank can take while all ranks on its GPU stay resident.
/// Throws InvalidArgument if a GPU has too few multiprocessors for its ranks.
int block_budget(std::span<const RankProfile> ranks);

/// The most blocks with which the ranks that wait leave a late one room for any kernel, if several share a GPU.
int blocks_that_leave_room(int multiprocessors, int ranks_on_gpu);

/// What to add to a message's Timeout if so few work queues may be its cause; else nothing.
const char* hint_on_work_queues(std::optional<int> chosen, bool under_mps);

/// Settings of this process's CUDA.
struct CudaSettings {
  int connections;
  bool launches_block;
  bool loads_lazily;
};

/// Throws InvalidArgument for settings that must deadlock, and returns warnings about those that may, or that crawl.
/// Only the first of the ranks that a warning concerns gets it.
std::vector<std::string> check_sharing(std::span<const RankProfile> ranks, int rank, const CudaSettings& settings);

}  // namespace peerheap::runtime
