#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "bootstrap/team.hpp"
#include "ops/cluster/cluster.hpp"
#include "ops/fault.hpp"

namespace peerheap::ops {

/// Stands between a rank's kernels and its team. It tells the kernels of ranks that are gone and of failures elsewhere,
/// and turns a kernel's fault into an error for the handler, the caller and the peers. It makes no CUDA call.
class Watchdog {
 public:
  /// What the communicator has of NCCL, whose errors are its own, and whose waits end when it fails.
  struct Nccl {
    Cluster* cluster = nullptr;
    nccl::Comm* windows = nullptr;
  };

  Watchdog(bootstrap::Team& team, device::detail::Status& status, std::function<void(const Error&)> handler,
           Advice advice, Nccl nccl, bool under_mps);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Reports what is still to report, and ends the waits of any kernels that are left.
  ~Watchdog();

  /// Throws the communicator's failure, if there is one. Two loads if there is none.
  void check() {
    if (alarmed_.load(std::memory_order_relaxed) || fault_posted()) raise();
  }

  /// Takes in the team's latest news now, without waiting for the thread to.
  void notice() { update(team_.news()); }

  /// The same once the kernels have ended, so that a failure of the network need not wait for one to report it.
  void conclude();

  void replace_handler(std::function<void(const Error&)> handler);

  /// For a process that ends with communicators open: its ranks leave, and their kernels stop waiting. `exit` calls it.
  static void abandon_all();

 private:
  void abandon() noexcept;

  [[nodiscard]] bool fault_posted() const {
    return device::detail::load<device::detail::Order::synchronizing>(&status_.fault_posted) != 0;
  }

  void watch();
  void look_at_nccl();
  void abort_kernels() noexcept;
  [[noreturn]] void raise();

  /// Acts on the news. Returns the failure once it is settled.
  std::optional<bootstrap::Failure> update(const bootstrap::News& news);
  std::optional<bootstrap::Failure> diagnose(const bootstrap::News& news);

  bootstrap::Team& team_;
  device::detail::Status& status_;
  std::function<void(const Error&)> handler_;
  Advice advice_;
  Nccl nccl_;
  bool under_mps_;
  std::atomic<bool> alarmed_ = false;
  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;
  bootstrap::RankSet left_ = 0;
  os::Clock::time_point alarmed_at_;
  std::optional<bootstrap::Failure> failure_;
  std::thread thread_;
};

}  // namespace peerheap::ops
