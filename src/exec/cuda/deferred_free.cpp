#include "exec/cuda/deferred_free.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>

#include "base/os/process.hpp"
#include "exec/cuda/driver.hpp"
#include "exec/cuda/gpu.hpp"

namespace peerheap::exec {
namespace {

using Resources = std::list<std::shared_ptr<std::byte>>;

struct DeferredFrees {
  std::mutex mutex;
  std::map<int, Resources> by_gpu;  // with an entry for each GPU that the library has memory on
};

thread_local bool beside_captures = false;

void defer_free(int gpu, Resources& resources) {
  auto& deferred = os::per_process<DeferredFrees>();
  const std::scoped_lock lock(deferred.mutex);
  deferred.by_gpu[gpu].splice(deferred.by_gpu[gpu].end(), resources);
}

}  // namespace

std::shared_ptr<std::byte> defer_free_when_dropped(int gpu, std::shared_ptr<std::byte> memory) {
  Resources none;
  defer_free(gpu, none);
  std::byte* data = memory.get();
  return {data, [gpu, held = Resources{std::move(memory)}](std::byte*) mutable { defer_free(gpu, held); }};
}

bool falls_idle(int gpu, os::Duration wait_limit) {
  const GpuVisit visit(context_of(gpu));
  const CaptureExemption exemption;
  const Event idle;
  idle.record_all_streams(gpu);
  return os::poll_for(wait_limit, [&] { return idle.passed(); });
}

void run_beside_captures(int gpu, const std::function<void()>& work) {
  const std::unique_ptr<bool, void (*)(bool*)> reset(&beside_captures, [](bool* flag) { *flag = false; });
  beside_captures = true;
  run_on_gpu_thread(gpu, work);
}

// A call that frees can wait for the kernels of other GPUs too, and each GPU's mappings keep the others' memory alive.
void free_deferred(os::Duration wait_limit) {
  if (beside_captures) return;
  std::map<int, Resources> by_gpu;
  {
    auto& deferred = os::per_process<DeferredFrees>();
    const std::scoped_lock lock(deferred.mutex);
    for (auto& [gpu, resources] : deferred.by_gpu) by_gpu[gpu].swap(resources);
  }
  if (std::ranges::all_of(by_gpu, [](const auto& entry) { return entry.second.empty(); })) return;
  try {
    const bool idle =
        std::ranges::all_of(by_gpu, [&](const auto& entry) { return falls_idle(entry.first, wait_limit); });
    for (auto& [gpu, resources] : by_gpu) {
      const GpuVisit visit(context_of(gpu));
      const CaptureExemption exemption;
      if (idle) resources.clear();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they stay on the list for the next call
  }
  for (auto& [gpu, resources] : by_gpu) defer_free(gpu, resources);
}

}  // namespace peerheap::exec
