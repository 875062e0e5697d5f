#include "ranks.hpp"

#include <future>
#include <map>
#include <mutex>

#include "exec/cuda/gpu.hpp"

namespace peerheap::tool {

void run_threads(int ranks, const RankMain& rank_main) {
  std::mutex mutex;
  std::map<int, ThreadRanks> meetings;
  const auto meeting = [&](int number) {
    const std::scoped_lock lock(mutex);
    return meetings.try_emplace(number, ranks).first->second;
  };
  std::vector<std::future<std::unique_ptr<support::Processor>>> threads(static_cast<std::size_t>(ranks));
  for (int rank = 0; auto& thread : threads) {
    const Join join = [&meeting, rank, joins = 0](const CommunicatorOptions& options) mutable {
      return Communicator::from_threads(meeting(joins++), rank, options);
    };
    thread = std::async(std::launch::async, rank_main, join);
    ++rank;
  }
  for (const auto& thread : threads) thread.wait();
  for (auto& thread : threads) thread.get();
}

bool processes_would_take_turns(Memory memory, int ranks) {
  if (memory == Memory::host || (memory == Memory::automatic && os::env("PEERHEAP_MEMORY") == "host")) return false;
  const int gpus = exec::gpu_count();
  return gpus > 0 && ranks > gpus && !exec::describe_gpu(0).under_mps;
}

}  // namespace peerheap::tool
