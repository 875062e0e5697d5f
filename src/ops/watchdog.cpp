#include "ops/watchdog.hpp"

#include <bit>
#include <cstdlib>
#include <set>

#include "os/process.hpp"
#include "os/text.hpp"

namespace peerheap::ops {
namespace {

using bootstrap::Failure;
using bootstrap::News;
using device::detail::Order;
using device::detail::Reason;

// How often a kernel's fault is looked for, and how long kernels get after a death to say what they were waiting in.
constexpr os::Duration period{10};
constexpr os::Duration time_to_answer{50};

// Under MPS, a kernel that outlives its process faults all other clients. No event tells when a graph's have ended.
constexpr os::Duration time_to_end{20};

/// Ranks whose process ends through `exit` have left, not died.
struct Living {
  std::mutex mutex;
  std::set<Watchdog*> watchdogs;
  std::atomic<os::Clock::time_point> may_exit_at;
};

void hand_to(const std::function<void(const Error&)>& handler, const Failure& failure) noexcept {
  try {
    try {
      failure.raise();
    } catch (const Error& error) {
      handler(error);
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): there is nobody to hand a handler's own exception to
  }
}

}  // namespace

Watchdog::Watchdog(bootstrap::Team& team, device::detail::Status& status, std::function<void(const Error&)> handler,
                   Advice advice, Nccl nccl, bool under_mps)
    : team_(team), status_(status), handler_(std::move(handler)), advice_(advice), nccl_(nccl), under_mps_(under_mps) {
  [[maybe_unused]] static const int registered = std::atexit(&abandon_all);
  thread_ = os::start_thread("peerheap-watch", [this] { watch(); });
  auto& living = os::per_process<Living>();
  const std::scoped_lock lock(living.mutex);
  living.watchdogs.insert(this);
}

Watchdog::~Watchdog() {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
  {
    auto& living = os::per_process<Living>();
    const std::scoped_lock lock(living.mutex);
    living.watchdogs.erase(this);
  }
  stopping_ = true;
  team_.wake();
  thread_.join();
  abort_kernels();
}

void Watchdog::replace_handler(std::function<void(const Error&)> handler) {
  const std::scoped_lock lock(mutex_);
  handler_.swap(handler);
}

void Watchdog::abandon_all() {
  auto& living = os::per_process<Living>();
  const std::scoped_lock lock(living.mutex);
  for (Watchdog* watchdog : living.watchdogs) watchdog->abandon();
  living.watchdogs.clear();
  std::this_thread::sleep_until(living.may_exit_at.load());
}

void Watchdog::abandon() noexcept {
  abort_kernels();
  team_.leave();
  if (nccl_.cluster == nullptr) return;
  nccl_.cluster->stop();  // which first lets NCCL send what it has
  nccl::wait_for_background();
}

void Watchdog::abort_kernels() noexcept {
  device::detail::store<Order::synchronizing>(&status_.abort, 1);
  if (under_mps_) os::per_process<Living>().may_exit_at = os::Clock::now() + time_to_end;
}

void Watchdog::watch() {
  News news;
  for (bool last = false; !last;) {
    last = stopping_;
    news = team_.news(news, period, &stopping_);
    update(news);
    if (!alarmed_ && !last) look_at_nccl();
  }
  conclude();
}

void Watchdog::conclude() {
  if (nccl_.cluster != nullptr && !alarmed_ && !fault_posted()) {
    if (const auto failure = nccl_.cluster->verdict(team_.name(), team_.timeout())) team_.fail(*failure);
  }
  notice();
}

void Watchdog::look_at_nccl() {
  std::optional<Failure> failure;
  if (nccl_.cluster != nullptr) failure = nccl_.cluster->look(team_.name(), team_.timeout());
  if (const auto error = nccl_.windows != nullptr ? nccl_.windows->error() : std::nullopt)
    failure = {Failure::Kind::other, text("NCCL has failed on rank ", team_.name(), ": ", *error), team_.name()};
  if (failure && !fault_posted()) team_.fail(*failure);
}

void Watchdog::raise() {
  for (;; std::this_thread::sleep_for(os::Duration(1))) {
    if (const auto failure = update(team_.news())) failure->raise();
  }
}

std::optional<Failure> Watchdog::update(const News& news) {
  std::unique_lock lock(mutex_);
  if (failure_) return failure_;
  if (!alarmed_ && (news.failure || news.dead != 0 || fault_posted())) {
    alarmed_at_ = os::Clock::now();
    alarmed_ = true;
    abort_kernels();
    if (nccl_.cluster != nullptr) nccl_.cluster->stop();
    if (nccl_.windows != nullptr) nccl_.windows->stop();
  }
  left_ |= news.left;
  device::detail::store<Order::synchronizing>(&status_.left, left_);
  if (!alarmed_) return std::nullopt;

  // Another thread may have raised the alarm on news that is later than this one's.
  const News latest = team_.news();
  auto failure = failure_ = diagnose(latest);
  if (!failure) return std::nullopt;
  if (!latest.failure) team_.fail(*failure);
  const auto handler = handler_;
  lock.unlock();
  hand_to(handler, *failure);
  return failure;
}

std::optional<Failure> Watchdog::diagnose(const News& news) {
  const bool posted = fault_posted();
  // A peer's word comes first, since it may be why that peer is gone. But each rank shows its own side of a mismatch.
  const bool saw_mismatch =
      posted && (status_.fault.reason == Reason::mismatch || status_.fault.reason == Reason::far_mismatch);
  if (news.failure && !saw_mismatch) return news.failure;
  if (posted)
    return explain(status_.fault, team_, news.dead, advice_,
                   nccl_.cluster != nullptr ? nccl_.cluster->error() : std::nullopt);
  if (!stopping_ && os::Clock::now() < alarmed_at_ + time_to_answer) return std::nullopt;
  const int dead = team_.name(std::countr_zero(news.dead));
  return Failure{Failure::Kind::peer_lost,
                 text("rank ", dead, " died while rank ", team_.name(), " was between operations"), dead};
}

}  // namespace peerheap::ops
