// NCCL's set-up calls wait for peers without limit. So they run on a thread that can be left behind.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>

#include "base/os/wait.hpp"
#include "bootstrap/host_group.hpp"

struct CUstream_st;

namespace peerheap::nccl {

struct WaitPolicy {
  const char* operation;
  int rank;
  os::Duration timeout;

  /// Called while waiting. It may throw, which ends the wait.
  std::function<void()> look_around = [] {};

  /// Ends the wait when the host group fails, too.
  static WaitPolicy of(bootstrap::HostGroup& host_group, const char* operation) {
    return {operation, host_group.name(), host_group.timeout(),
            [&host_group, operation] { host_group.check(operation); }};
  }

  /// For ranks that have just met, and so wait for NCCL's own set-up, which can take longer than a short deadline.
  [[nodiscard]] WaitPolicy once_met() const {
    return {operation, rank, std::max<os::Duration>(timeout, std::chrono::minutes(1)), look_around};
  }

  /// Calls `work` with the GPU current and a stream of its own, and waits for both. `work` must own all that it uses.
  /// Throws what it threw; or Timeout, or PeerLost if this thread is interrupted.
  void run(std::optional<int> gpu, std::function<void(CUstream_st*)> work) const;
};

/// Calls `work` on a thread that nobody joins, with the GPU current. What it throws is dropped.
void run_in_background(std::optional<int> gpu, std::function<void()> work) noexcept;

/// Waits for such threads to end, for 2 s at most, and not again for those that it has given up on.
/// The process's exit waits for those too, since they may have been waiting for a graph to be destroyed.
void wait_for_background();

}  // namespace peerheap::nccl
