#include "runtime/placement.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "bootstrap/bytes.hpp"
#include "exec/cuda/gpu.hpp"
#include "kernel/kernel.hpp"

namespace peerheap::runtime {
namespace {

const RankProfile& at(std::span<const RankProfile> ranks, int rank) { return ranks[static_cast<std::size_t>(rank)]; }

std::string describe_options(const RankProfile& rank) {
  return text("memory ", to_string(rank.memory), ", workspace_bytes ", rank.workspace_bytes, ", max_blocks ",
              rank.max_blocks);
}

}  // namespace

std::string RankProfile::encode() const {
  return bootstrap::pack(memory, workspace_bytes, max_blocks, process, gpu, multiprocessors, under_mps);
}

RankProfile RankProfile::decode(std::string_view bytes) {
  bootstrap::Reader in(bytes);
  return {in.get<Memory>(),      in.get<std::size_t>(), in.get<int>(), in.get<std::string>(),
          in.get<std::string>(), in.get<int>(),         in.get<bool>()};
}

Neighbours Neighbours::of(std::span<const RankProfile> ranks, int rank) {
  Neighbours count{0, 0, 0};
  for (const RankProfile& peer : ranks) {
    const bool process = peer.process == at(ranks, rank).process;
    const bool gpu = &peer == &at(ranks, rank) || (!peer.gpu.empty() && peer.gpu == at(ranks, rank).gpu);
    count.in_process += process ? 1 : 0;
    count.on_gpu += gpu ? 1 : 0;
    count.in_context += process && gpu ? 1 : 0;
  }
  return count;
}

void check_same_options(std::span<const RankProfile> ranks, int rank) {
  const std::string mine = describe_options(at(ranks, rank));
  for (int peer = 0; peer < std::ssize(ranks); ++peer) {
    if (const std::string theirs = describe_options(at(ranks, peer)); theirs != mine) {
      throw Mismatch(text("rank ", rank, " has the options ", mine, ", and rank ", peer, " has ", theirs), peer,
                     "init");
    }
  }
}

int block_budget(std::span<const RankProfile> ranks) {
  int budget = kernel::block_limit;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const int sharing = Neighbours::of(ranks, rank).on_gpu;
    const int usable = at(ranks, rank).multiprocessors - (sharing > 1 ? exec::multiprocessors_for_copies : 0);
    if (usable < sharing) {
      throw InvalidArgument(text(sharing, " ranks share a GPU that has room for ", std::max(usable, 1), "; use fewer"),
                            rank, "init");
    }
    budget = std::min(budget, usable / sharing);
  }
  return budget;
}

bool take_turns(std::span<const RankProfile> ranks) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const Neighbours beside = Neighbours::of(ranks, rank);
    if (beside.on_gpu > beside.in_context && !at(ranks, rank).under_mps) return true;
  }
  return false;
}

int blocks_that_leave_room(int multiprocessors, int ranks_on_gpu) {
  // A cluster takes up to 8 whole multiprocessors in one of at most 8 groups, and blocks are spread over all groups.
  constexpr int room_for_a_cluster = (8 * 7) + 1;
  return std::max((multiprocessors - room_for_a_cluster) / (ranks_on_gpu - 1), 1);
}

const char* hint_on_work_queues(std::optional<int> chosen, bool under_mps) {
  if (chosen ? *chosen >= 8 : !under_mps) return "";
  return "; with so few CUDA work queues, a call that waits can block those on other streams: use requests, or set "
         "CUDA_DEVICE_MAX_CONNECTIONS=8";
}

std::vector<std::string> check_sharing(std::span<const RankProfile> ranks, int rank, const CudaSettings& settings) {
  const Neighbours beside = Neighbours::of(ranks, rank);
  const Neighbours before = Neighbours::of(ranks.first(static_cast<std::size_t>(rank) + 1), rank);
  std::vector<std::string> warnings;
  if (before.on_gpu == 1 && beside.on_gpu > beside.in_context && !at(ranks, rank).under_mps) {
    warnings.push_back(text(beside.on_gpu, " ranks share ", at(ranks, rank).gpu,
                            " from several processes without MPS. ",
                            "They take turns on it, so each operation takes milliseconds. Give each rank a GPU, or "
                            "start MPS (nvidia-cuda-mps-control -d)"));
  }
  if (beside.in_context == 1) return warnings;

  const std::string threads = text(beside.in_context, " ranks are threads on one GPU");
  if (settings.launches_block) throw InvalidArgument(threads + ", and would deadlock; unset CUDA_LAUNCH_BLOCKING");
  const std::string queues = text(threads, ", which has ", settings.connections, " work queues. Streams that share a ",
                                  "queue deadlock; set CUDA_DEVICE_MAX_CONNECTIONS=32 before CUDA starts");
  if (beside.in_context > 32) throw InvalidArgument(threads + ", and CUDA has work queues for 32; use fewer");
  if (settings.connections < beside.in_context) throw InvalidArgument(queues);
  if (before.in_context != 1) return warnings;
  if (settings.connections < std::min(32, 2 * beside.in_context)) warnings.push_back(queues);
  if (settings.loads_lazily) {
    warnings.push_back(threads +
                       ", and CUDA loads kernels lazily. The first launch of one of yours can deadlock with " +
                       "a rank that waits; set CUDA_MODULE_LOADING=EAGER, or launch each once beforehand");
  }
  return warnings;
}

}  // namespace peerheap::runtime
