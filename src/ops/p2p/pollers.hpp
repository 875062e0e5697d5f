// Keeps a rank's requests moving while nobody waits for them. ops/p2p/device/progress.hpp says how.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "base/os/shared_thread.hpp"
#include "exec/task_sequence.hpp"
#include "ops/p2p/device/args.hpp"

namespace peerheap::ops {

/// Thread-safe.
class Pollers {
 public:
  /// `blocks` are those for a large message.
  Pollers(exec::Executor& executor, const kernel::p2p::Endpoint& endpoint, int blocks, bool resident);

  /// Call before a request is posted. From then on, a thread starts relaunches whenever the kernels say that one is
  /// pending.
  void expect_request();

  /// Call once for each post with `has_poller`.
  void follow(const std::shared_ptr<exec::Completion>& posted, bool large);

  /// Keeps a relaunch running, pending messages or not, for as long as the result lives.
  std::shared_ptr<const void> keep_on_call();

  /// Starts a relaunch now, if one is due and the caller is the first to notice.
  void nudge();

  /// Starts no more relaunches.
  void stop();

 private:
  void tick() noexcept;
  bool launch(kernel::p2p::Role role, kernel::Word launch_number, bool large, std::size_t stream,
              const std::shared_ptr<exec::Completion>& after);

  exec::Executor& executor_;
  kernel::p2p::Endpoint endpoint_;
  int blocks_;
  bool resident_;
  std::atomic<os::Clock::time_point> last_change_;
  std::shared_ptr<const int> callers_ = std::make_shared<const int>();  // its other owners want a relaunch on call

  std::mutex posts_mutex_;
  kernel::Word posts_ = 0;

  std::mutex relaunches_mutex_;
  kernel::Word relaunches_ = 0;
  kernel::Word pending_ = 0;
  os::Clock::time_point last_relaunch_;

  std::mutex task_mutex_;
  std::atomic<bool> stopped_ = false;
  std::optional<os::SharedThread::Task> task_;
};

}  // namespace peerheap::ops
