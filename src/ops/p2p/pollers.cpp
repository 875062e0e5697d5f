#include "ops/p2p/pollers.hpp"

#include <algorithm>
#include <utility>

#include "base/os/process.hpp"
#include "ops/p2p/launch_plan.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::ops {
namespace {

using kernel::Order;
using kernel::Word;
using kernel::p2p::Role;

// Relaunches follow each other quickly while things happen, and ever more slowly while nothing does.
constexpr os::Clock::duration shortest_pause = std::chrono::microseconds(500);
constexpr os::Duration longest_pause{10};

struct RelaunchThread : os::SharedThread {
  RelaunchThread() : SharedThread("peerheap-relay", longest_pause) {}
};

}  // namespace

Pollers::Pollers(exec::Executor& executor, const kernel::p2p::Endpoint& endpoint, int blocks, bool resident)
    : executor_(executor), endpoint_(endpoint), blocks_(blocks), resident_(resident) {}

void Pollers::expect_request() {
  const auto now = os::Clock::now();
  last_change_ = now;
  const std::scoped_lock lock(task_mutex_);
  if (stopped_) return;
  if (!task_) task_.emplace(os::per_process<RelaunchThread>(), [this](bool /*woken*/) { tick(); });
  task_->run_by(now + shortest_pause);
}

void Pollers::follow(const std::shared_ptr<exec::Completion>& posted, bool large) {
  const std::scoped_lock lock(posts_mutex_);
  launch(Role::poller, ++posts_, large, 0, posted);
}

std::shared_ptr<const void> Pollers::keep_on_call() {
  std::shared_ptr<const void> caller = callers_;
  nudge();
  return caller;
}

void Pollers::nudge() {
  const std::unique_lock lock(relaunches_mutex_, std::try_to_lock);
  if (!lock || stopped_) return;
  const auto now = os::Clock::now();
  const Word pending = kernel::load<Order::relaxed>(&endpoint_.host->in_background);
  const bool streams = pending != 0 && kernel::load<Order::relaxed>(&endpoint_.host->streaming) != 0;
  if (std::exchange(pending_, pending) != pending || streams) last_change_ = now;
  // Until the last has started, the one before it stays, and this one would be queued behind that.
  const bool started = kernel::load<Order::relaxed>(&endpoint_.host->latest_relaunch) == relaunches_;
  if ((pending == 0 && callers_.use_count() == 1) || !started || now < last_relaunch_ + (shortest_pause / 2)) return;
  if (launch(Role::relaunch, relaunches_ + 1, streams, 1 + (relaunches_ % 2), nullptr)) ++relaunches_;
  last_relaunch_ = now;
}

void Pollers::stop() {
  {
    const std::scoped_lock lock(relaunches_mutex_);
    stopped_ = true;
    kernel::store<Order::relaxed>(&endpoint_.host->heartbeat, kernel::p2p::HostWords::stopped);
  }
  const std::scoped_lock lock(task_mutex_);
  task_.reset();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
void Pollers::tick() noexcept {
  nudge();
  // A poller must leave if something that waits for it holds up its relaunch: a cudaFree holds up the launch.
  const auto now = os::Clock::now();
  const auto wait_limit = std::chrono::nanoseconds(kernel::load<Order::relaxed>(&endpoint_.comm.status->timeout_ns));
  if (const std::unique_lock lock(relaunches_mutex_, std::try_to_lock);
      lock && !stopped_ && now < last_relaunch_ + wait_limit)
    kernel::p2p::change(endpoint_.host->heartbeat, 1);
  auto pause = std::max(shortest_pause, (now - last_change_.load()) / 8);
  if (callers_.use_count() > 1)
    pause = std::min(pause, 4 * shortest_pause);  // each device synchronisation waits for one
  if (const std::unique_lock lock(task_mutex_, std::try_to_lock); lock && task_) task_->run_by(now + pause);
}

/// If there is no thread for it now, the next relaunch takes its place. If the GPU has failed, the next call says so.
bool Pollers::launch(Role role, Word launch_number, bool large, std::size_t stream,
                     const std::shared_ptr<exec::Completion>& after) {
  const kernel::p2p::ProgressKernel::Args args{{.at = endpoint_,
                                                .role = role,
                                                .on_call = role == Role::relaunch && callers_.use_count() > 1,
                                                .resident = resident_,
                                                .launch_number = launch_number}};
  try {
    executor_.launch_in_background(progress_launch(args, large ? blocks_ : 1), stream, after);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace peerheap::ops
