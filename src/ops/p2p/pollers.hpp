// Keeps a rank's requests moving while nobody waits for them. ops/p2p/device/progress.hpp says how.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "base/os/shared_thread.hpp"
#include "exec/chain.hpp"
#include "ops/p2p/device/args.hpp"

namespace peerheap::ops {

/// Thread-safe.
class Escorts {
 public:
  /// `blocks` are those for a large message.
  Escorts(exec::Executor& executor, const protocol::p2p::Endpoint& endpoint, int blocks, bool resident);

  /// Call before a request is posted. From then on, a thread starts relays whenever the kernels say that one is
  /// pending.
  void expect_request();

  /// Call once for each post that is `escorted`.
  void follow(const std::shared_ptr<exec::Completion>& posted, bool large);

  /// Keeps a relay running, pending messages or not, for as long as the result lives.
  std::shared_ptr<const void> keep_on_call();

  /// Starts a relay now, if one is due and the caller is the first to notice.
  void nudge();

  /// Starts no more relays.
  void stop();

 private:
  void tick() noexcept;
  bool launch(protocol::p2p::Role role, protocol::Word ticket, bool large, std::size_t stream,
              const std::shared_ptr<exec::Completion>& after);

  exec::Executor& executor_;
  protocol::p2p::Endpoint endpoint_;
  int blocks_;
  bool resident_;
  std::atomic<os::Clock::time_point> last_change_;
  std::shared_ptr<const int> callers_ = std::make_shared<const int>();  // its other owners want a relay on call

  std::mutex posts_mutex_;
  protocol::Word posts_ = 0;

  std::mutex relays_mutex_;
  protocol::Word relays_ = 0;
  protocol::Word pending_ = 0;
  os::Clock::time_point last_relay_;

  std::mutex task_mutex_;
  std::atomic<bool> stopped_ = false;
  std::optional<os::SharedThread::Task> task_;
};

}  // namespace peerheap::ops
