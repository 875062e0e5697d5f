#include "exec/cuda/first_uses.hpp"

#include <chrono>

namespace peerheap::exec {

FirstUses::Turn FirstUses::turn_for(cudaStream_t stream, std::uint64_t kind) {
  if (!shares_context_) return {};
  const StreamState now = StreamState::of(stream);
  if (now.capture) return {};
  {
    const std::scoped_lock lock(mutex_);
    if (used_.contains({now.id, kind})) return {};
    constexpr std::size_t kept = 1024;
    if (used_.size() == kept) used_.clear();
    used_.emplace(now.id, kind);
  }
  static std::timed_mutex dependencies;
  return {dependencies, std::chrono::milliseconds(100)};
}

void FirstUses::forget_if_idle(cudaStream_t stream) {
  if (!shares_context_) return;
  const StreamState now = StreamState::of(stream);
  const CaptureExemption exemption;
  if (now.capture || cudaStreamQuery(stream) != cudaSuccess) return;
  const std::scoped_lock lock(mutex_);
  used_.erase(used_.lower_bound({now.id, 0}), used_.lower_bound({now.id + 1, 0}));
}

}  // namespace peerheap::exec
