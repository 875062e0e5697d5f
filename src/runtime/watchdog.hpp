#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "base/os/shared_thread.hpp"
#include "bootstrap/host_group.hpp"
#include "runtime/fault.hpp"
#include "runtime/internode/cluster.hpp"
#include "runtime/stall_report.hpp"
#include "runtime/topology.hpp"

namespace peerheap::runtime {

/// Stands between a rank's kernels and its host group. It tells the kernels of ranks that are gone and of failures
/// elsewhere, and turns a kernel's fault into an error for the handler, the caller and the peers. It makes no CUDA
/// call. One thread serves all watchdogs of the process.
class Watchdog {
 public:
  /// What the communicator has of NCCL, whose errors are its own, and whose waits end when it fails.
  struct Nccl {
    Cluster* cluster = nullptr;
    nccl::Comm* windows = nullptr;
  };

  Watchdog(bootstrap::HostGroup& host_group, device::detail::Status& status, StatusReporter& reporter,
           const Topology& topology, TimeoutHint hint, Nccl nccl);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Reports what is still to report, and ends the waits of any kernels that are left.
  ~Watchdog();

  /// Throws the communicator's failure, if there is one. Two loads if there is none.
  void check() {
    if (alarmed_.load(std::memory_order_relaxed) || fault_posted()) raise();
  }

  /// Takes in the host group's latest news now, without waiting for the thread to.
  void notice() { update(host_group_.peer_status()); }

  /// The same once the kernels have ended, so that a failure of the network need not wait for one to report it.
  void conclude();

  /// The caller has learnt of the failure in another way than by `check`, if there is one.
  void count_as_thrown();

  /// The failure, unless a call has thrown it. It then counts as thrown.
  std::optional<bootstrap::Failure> take_unthrown();

  /// Returns once no call of the old ones is under way.
  void replace_handlers(const CommunicatorOptions& options);

  /// For a process that ends with the communicator open: the rank leaves, and its kernels stop waiting.
  void abandon() noexcept;

  /// Leaves a failure that no call has thrown to the process's exit status.
  void pass_on_unthrown() noexcept;

 private:
  [[nodiscard]] bool fault_posted() const {
    return device::detail::load<device::detail::Order::synchronizing>(&status_.fault_posted) != 0;
  }

  void watch(bool has_news);
  void look_at_nccl();
  void abort_kernels() noexcept;
  [[noreturn]] void raise();

  /// Waits for the few steps between an alarm and its failure.
  bootstrap::Failure settle();

  [[nodiscard]] bool is_death(const bootstrap::Failure& failure) const;

  /// Acts on the news. Returns the failure once it is settled.
  std::optional<bootstrap::Failure> update(const bootstrap::PeerStatus& peer_status, bool on_shared_thread = false);
  std::optional<bootstrap::Failure> diagnose(const bootstrap::PeerStatus& peer_status);

  /// The loss of another machine, with the reason that it gives. Gives nothing while that may yet come.
  std::optional<bootstrap::Failure> with_far_cause(bootstrap::Failure loss);

  /// A handler of the user's may take any time, which the shared thread does not have.
  void call_on_new_thread(std::function<void()> handler);

  bootstrap::HostGroup& host_group_;
  device::detail::Status& status_;
  StatusReporter& reporter_;
  StallReport stall_;
  TimeoutHint hint_;
  Nccl nccl_;
  bool under_mps_;
  std::atomic<bool> alarmed_ = false;
  std::atomic<bool> settled_ = false;
  std::atomic<bool> thrown_ = false;
  std::atomic<int> handlers_running_ = 0;

  std::mutex mutex_;
  std::function<void(const Error&)> on_error_;
  std::function<void(const std::string&)> on_warning_;
  bootstrap::RankSet left_ = 0;
  os::Clock::time_point alarmed_at_;
  std::uint64_t question_ = 0;
  std::optional<bootstrap::Failure> failure_;
  std::optional<os::SharedThread::Task> task_;
};

}  // namespace peerheap::runtime
