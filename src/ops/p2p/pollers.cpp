#include "ops/p2p/pollers.hpp"

#include <algorithm>
#include <utility>

#include "base/os/process.hpp"
#include "ops/p2p/launch_plan.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::ops {
namespace {

using protocol::Order;
using protocol::Word;
using protocol::p2p::Role;

// Relays follow each other quickly while things happen, and ever more slowly while nothing does.
constexpr os::Clock::duration shortest_pause = std::chrono::microseconds(500);
constexpr os::Duration longest_pause{10};

struct RelayThread : os::SharedThread {
  RelayThread() : SharedThread("peerheap-relay", longest_pause) {}
};

}  // namespace

Escorts::Escorts(exec::Executor& executor, const protocol::p2p::Endpoint& endpoint, int blocks, bool resident)
    : executor_(executor), endpoint_(endpoint), blocks_(blocks), resident_(resident) {}

void Escorts::expect_request() {
  const auto now = os::Clock::now();
  last_change_ = now;
  const std::scoped_lock lock(task_mutex_);
  if (stopped_) return;
  if (!task_) task_.emplace(os::per_process<RelayThread>(), [this](bool /*woken*/) { tick(); });
  task_->run_by(now + shortest_pause);
}

void Escorts::follow(const std::shared_ptr<exec::Completion>& posted, bool large) {
  const std::scoped_lock lock(posts_mutex_);
  launch(Role::escort, ++posts_, large, 0, posted);
}

std::shared_ptr<const void> Escorts::keep_on_call() {
  std::shared_ptr<const void> caller = callers_;
  nudge();
  return caller;
}

void Escorts::nudge() {
  const std::unique_lock lock(relays_mutex_, std::try_to_lock);
  if (!lock || stopped_) return;
  const auto now = os::Clock::now();
  const Word pending = protocol::load<Order::relaxed>(&endpoint_.host->in_background);
  const bool streams = pending != 0 && protocol::load<Order::relaxed>(&endpoint_.host->streaming) != 0;
  if (std::exchange(pending_, pending) != pending || streams) last_change_ = now;
  // Until the last has started, the one before it stays, and this one would be queued behind that.
  const bool started = protocol::load<Order::relaxed>(&endpoint_.host->latest_relay) == relays_;
  if ((pending == 0 && callers_.use_count() == 1) || !started || now < last_relay_ + (shortest_pause / 2)) return;
  if (launch(Role::relay, relays_ + 1, streams, 1 + (relays_ % 2), nullptr)) ++relays_;
  last_relay_ = now;
}

void Escorts::stop() {
  {
    const std::scoped_lock lock(relays_mutex_);
    stopped_ = true;
    protocol::store<Order::relaxed>(&endpoint_.host->heartbeat, protocol::p2p::HostWords::stopped);
  }
  const std::scoped_lock lock(task_mutex_);
  task_.reset();
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
void Escorts::tick() noexcept {
  nudge();
  // An escort must leave if something that waits for it holds up its relay: a cudaFree holds up the launch.
  const auto now = os::Clock::now();
  const auto patience = std::chrono::nanoseconds(endpoint_.comm.timeout_ns);
  if (const std::unique_lock lock(relays_mutex_, std::try_to_lock); lock && !stopped_ && now < last_relay_ + patience)
    protocol::p2p::change(endpoint_.host->heartbeat, 1);
  auto pause = std::max(shortest_pause, (now - last_change_.load()) / 8);
  if (callers_.use_count() > 1)
    pause = std::min(pause, 4 * shortest_pause);  // each device synchronisation waits for one
  if (const std::unique_lock lock(task_mutex_, std::try_to_lock); lock && task_) task_->run_by(now + pause);
}

/// If there is no thread for it now, the next relay takes its place. If the GPU has failed, the next call says so.
bool Escorts::launch(Role role, Word ticket, bool large, std::size_t stream,
                     const std::shared_ptr<exec::Completion>& after) {
  const protocol::p2p::ProgressKernel::Args args{{.at = endpoint_,
                                                  .role = role,
                                                  .on_call = role == Role::relay && callers_.use_count() > 1,
                                                  .resident = resident_,
                                                  .ticket = ticket}};
  try {
    executor_.launch_in_background(progress_launch(args, large ? blocks_ : 1), stream, after);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace peerheap::ops
