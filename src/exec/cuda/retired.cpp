#include "exec/cuda/retired.hpp"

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

struct Retired {
  std::mutex mutex;
  std::map<int, Resources> by_gpu;  // with an entry for each GPU that the library has memory on
};

void retire(int gpu, Resources& resources) {
  auto& retired = os::per_process<Retired>();
  const std::scoped_lock lock(retired.mutex);
  retired.by_gpu[gpu].splice(retired.by_gpu[gpu].end(), resources);
}

}  // namespace

std::shared_ptr<std::byte> retire_when_dropped(int gpu, std::shared_ptr<std::byte> memory) {
  Resources none;
  retire(gpu, none);
  std::byte* data = memory.get();
  return {data, [gpu, held = Resources{std::move(memory)}](std::byte*) mutable { retire(gpu, held); }};
}

bool falls_idle(int gpu, os::Duration patience) {
  const GpuVisit visit(context_of(gpu));
  const CaptureExemption exemption;
  const Event idle;
  idle.record_all_streams(gpu);
  return os::poll_for(patience, [&] { return idle.passed(); });
}

// A call that frees can wait for the kernels of other GPUs too, and each GPU's mappings keep the others' memory alive.
void free_retired(os::Duration patience) {
  std::map<int, Resources> by_gpu;
  {
    auto& retired = os::per_process<Retired>();
    const std::scoped_lock lock(retired.mutex);
    for (auto& [gpu, resources] : retired.by_gpu) by_gpu[gpu].swap(resources);
  }
  if (std::ranges::all_of(by_gpu, [](const auto& entry) { return entry.second.empty(); })) return;
  try {
    const bool idle = std::ranges::all_of(by_gpu, [&](const auto& entry) { return falls_idle(entry.first, patience); });
    for (auto& [gpu, resources] : by_gpu) {
      const GpuVisit visit(context_of(gpu));
      const CaptureExemption exemption;
      if (idle) resources.clear();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they stay on the list for the next call
  }
  for (auto& [gpu, resources] : by_gpu) retire(gpu, resources);
}

}  // namespace peerheap::exec
