#include "runtime/watchdog.hpp"

#include <bit>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "runtime/call.hpp"
#include "runtime/exit.hpp"

namespace peerheap::runtime {
namespace {

using bootstrap::Failure;
using bootstrap::PeerStatus;
using device::detail::Order;
using device::detail::Reason;

// How often a kernel's fault is looked for, and how long kernels get after a death to say what they were waiting in.
constexpr os::Duration period{10};
constexpr os::Duration time_to_answer{50};

// Under MPS, a kernel that outlives its process faults all other clients. No event tells when a graph's have ended.
constexpr os::Duration time_to_end{20};

constexpr os::Duration time_to_hear = FailureNotices::time_limit + os::Duration(500);

struct WatchThread : os::SharedThread {
  WatchThread() : SharedThread("peerheap-watch", period, 4 * period) {}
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

Watchdog::Watchdog(bootstrap::HostGroup& host_group, device::detail::Status& status, StatusReporter& reporter,
                   const Topology& topology, TimeoutHint hint, Nccl nccl)
    : host_group_(host_group),
      status_(status),
      reporter_(reporter),
      stall_(host_group, reporter),
      hint_(hint),
      nccl_(nccl),
      under_mps_(topology.gpu && topology.gpu->under_mps),
      on_error_(topology.options.on_error),
      on_warning_(topology.options.on_warning) {
  auto& task = task_.emplace(os::per_process<WatchThread>(), [this](bool woken) { watch(woken); });
  host_group_.on_peer_status([&task] { task.wake(); });
  if (nccl_.cluster != nullptr) host_group_.on_unnamed_loss([this] { settle(); });
}

Watchdog::~Watchdog() {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
  host_group_.on_peer_status(nullptr);
  host_group_.on_unnamed_loss(nullptr);
  task_.reset();
  abort_kernels();
  os::poll_until([this] { return handlers_running_ == 0; });
}

void Watchdog::replace_handlers(const CommunicatorOptions& options) {
  auto on_error = options.on_error;
  auto on_warning = options.on_warning;
  {
    const std::scoped_lock lock(mutex_);
    on_error_.swap(on_error);
    on_warning_.swap(on_warning);
  }
  os::poll_until([this] { return handlers_running_ == 0; });
}

void Watchdog::abandon() noexcept {
  abort_kernels();
  host_group_.leave();
  os::poll_for(std::chrono::seconds(1), [this] { return handlers_running_ == 0; });  // one may be what called `exit`
  if (nccl_.cluster == nullptr) return;
  nccl_.cluster->stop();  // which first lets NCCL send what it has
  nccl::wait_for_background();
}

void Watchdog::abort_kernels() noexcept {
  device::detail::store<Order::synchronizing>(&status_.abort, 1);
  if (under_mps_) delay_exit(os::Clock::now() + time_to_end);
}

void Watchdog::watch(bool has_news) {
  // After an alarm, the waits that it has ended are still what a peer's survey needs to know.
  if (!has_news && !alarmed_) reporter_.look();
  if (has_news) host_group_.reply();
  if (has_news || (!settled_ && (alarmed_ || fault_posted()))) update(host_group_.peer_status(), true);
  if (alarmed_) return;
  look_at_nccl();
  if (const auto report = stall_.poll()) {
    std::unique_lock lock(mutex_);
    const auto handler = on_warning_;
    ++handlers_running_;
    lock.unlock();
    call_on_new_thread([handler, report] { handler(*report); });
    --handlers_running_;
  }
}

void Watchdog::call_on_new_thread(std::function<void()> handler) {
  const auto call = [this, work = std::make_shared<std::function<void()>>(std::move(handler))] {
    try {
      std::exchange(*work, nullptr)();
    } catch (...) {  // NOLINT(bugprone-empty-catch): there is nobody to hand a handler's own exception to
    }
    --handlers_running_;
  };
  ++handlers_running_;
  try {
    os::start_thread("peerheap-report", call).detach();
  } catch (const std::exception&) {
    call();
  }
}

void Watchdog::conclude() {
  if (nccl_.cluster != nullptr && !alarmed_ && !fault_posted()) {
    if (const auto failure = nccl_.cluster->verdict(host_group_.name(), host_group_.timeout()))
      host_group_.fail(*failure);
  }
  notice();
}

void Watchdog::look_at_nccl() {
  std::optional<Failure> failure;
  if (nccl_.cluster != nullptr) failure = nccl_.cluster->look(host_group_.name(), host_group_.timeout());
  if (const auto error = nccl_.windows != nullptr ? nccl_.windows->error() : std::nullopt)
    failure = {Failure::Kind::other, text("NCCL has failed on rank ", host_group_.name(), ": ", *error),
               host_group_.name()};
  if (failure && !fault_posted()) host_group_.fail(*failure);
}

Failure Watchdog::settle() {
  for (;; std::this_thread::sleep_for(os::Duration(1))) {
    if (const auto failure = update(host_group_.peer_status())) return *failure;
  }
}

void Watchdog::raise() {
  const Failure failure = settle();
  count_as_thrown();
  failure.raise();
}

void Watchdog::count_as_thrown() {
  notice();
  if (!alarmed_) return;
  thrown_ = true;
  if (host_group_.peer_status().dead != 0 || nccl_.cluster != nullptr) note_thrown_death();
}

std::optional<Failure> Watchdog::take_unthrown() {
  conclude();
  if (!alarmed_) return std::nullopt;
  const Failure failure = settle();
  const bool known = thrown_ || (is_death(failure) && has_thrown_a_death());
  count_as_thrown();
  return known ? std::nullopt : std::optional(failure);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
void Watchdog::pass_on_unthrown() noexcept {
  conclude();
  if (!alarmed_) return;
  const Failure failure = settle();
  if (!thrown_) fail_at_exit(failure, is_death(failure));
  thrown_ = true;  // only now, since `exit` may be doing the same on another thread
}

bool Watchdog::is_death(const Failure& failure) const {
  return failure.kind == Failure::Kind::peer_lost && (host_group_.peer_status().dead != 0 || nccl_.cluster != nullptr);
}

std::optional<Failure> Watchdog::update(const PeerStatus& peer_status, bool on_shared_thread) {
  std::unique_lock lock(mutex_);
  if (failure_) return failure_;
  if (!alarmed_ && (peer_status.failure || peer_status.dead != 0 || fault_posted())) {
    alarmed_at_ = os::Clock::now();
    alarmed_ = true;
    abort_kernels();
    if (nccl_.cluster != nullptr) nccl_.cluster->stop();
    if (nccl_.windows != nullptr) nccl_.windows->stop();
  }
  left_ |= peer_status.left;
  device::detail::store<Order::synchronizing>(&status_.left, left_);
  if (!alarmed_) return std::nullopt;

  // Another thread may have raised the alarm on news that is later than this one's.
  const PeerStatus latest = host_group_.peer_status();
  auto failure = failure_ = diagnose(latest);
  if (!failure) return std::nullopt;
  if (!latest.failure) host_group_.fail(*failure);
  if (nccl_.cluster != nullptr) nccl_.cluster->notices().announce(*failure, latest.dead != 0);
  settled_ = true;
  const auto report = [handler = on_error_, failure] { hand_to(handler, *failure); };
  ++handlers_running_;
  lock.unlock();
  on_shared_thread ? call_on_new_thread(report) : report();
  --handlers_running_;
  return failure;
}

/// All ranks of this machine listen, since the partner of one may be the dead rank. The first to hear tells the others.
std::optional<Failure> Watchdog::with_far_cause(Failure loss) {
  FailureNotices& notices = nccl_.cluster->notices();
  notices.listen(loss.rank);
  const auto cause = notices.heard();
  // That machine may know no more than that it has lost this one.
  const bool is_news =
      cause && cause->rank >= 0 && !(cause->awaits_cause && host_group_.rank_map().is_local(cause->rank));
  if (!is_news) return os::Clock::now() < alarmed_at_ + time_to_hear ? std::nullopt : std::optional(std::move(loss));
  loss.message =
      text(cause->message, ". That is on another machine, so ", loss.message.substr(0, loss.message.find(". ")));
  loss.rank = cause->rank;
  loss.awaits_cause = false;
  host_group_.fail(loss);
  return loss;
}

std::optional<Failure> Watchdog::diagnose(const PeerStatus& peer_status) {
  const bool posted = fault_posted();
  // A peer's word comes first, since it may be why that peer is gone. But each rank shows its own side of a mismatch.
  const bool saw_mismatch =
      posted && (status_.fault.reason == Reason::mismatch || status_.fault.reason == Reason::inter_node_mismatch);
  if (peer_status.failure && !saw_mismatch)
    return peer_status.failure->awaits_cause ? with_far_cause(*peer_status.failure) : peer_status.failure;
  if (posted) {
    Failure failure = explain(status_.fault, host_group_, peer_status.dead, hint_,
                              nccl_.cluster != nullptr ? nccl_.cluster->error() : std::nullopt);
    if (failure.awaits_cause) {
      host_group_.fail(failure);
      return std::nullopt;
    }
    if (status_.fault.reason != Reason::timeout || peer_status.dead != 0 ||
        Call::unpack(status_.fault.mine).is_from_any())
      return failure;
    // The rank that was awaited may itself be waiting.
    if (question_ == 0) question_ = host_group_.begin_survey();
    const bootstrap::Survey survey = host_group_.survey(question_);
    if (!survey.complete() && os::Clock::now() < alarmed_at_ + bootstrap::HostGroup::time_to_reply) return std::nullopt;
    survey.blame(failure, host_group_.rank(), bootstrap::only(status_.fault.peer));
    return failure;
  }
  if (os::Clock::now() < alarmed_at_ + time_to_answer) return std::nullopt;
  const int dead = host_group_.name(std::countr_zero(peer_status.dead));
  return Failure{Failure::Kind::peer_lost,
                 text("rank ", dead, " died while rank ", host_group_.name(), " was between operations"), dead};
}

}  // namespace peerheap::runtime
