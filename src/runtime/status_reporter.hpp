#pragma once

#include <map>
#include <mutex>

#include <atomic>
#include "bootstrap/host_group.hpp"
#include "peerheap/device/detail/state.hpp"
#include "runtime/flight_recorder.hpp"
#include "runtime/internode/cluster.hpp"

namespace peerheap::runtime {

/// Knows a rank's last calls and what it is waiting for, for `peerheap status` and for its peers. It makes no CUDA
/// call. Thread-safe.
class StatusReporter final : bootstrap::StatusSource {
 public:
  /// `cluster` may be null.
  StatusReporter(bootstrap::HostGroup& host_group, device::detail::Status& words, const Cluster* cluster);
  StatusReporter(const StatusReporter&) = delete;
  StatusReporter& operator=(const StatusReporter&) = delete;
  ~StatusReporter();

  /// Takes what the kernels have said of their waits. Call it every few milliseconds.
  void look();

  /// Those of the host and the kernels that have lasted through several looks.
  [[nodiscard]] std::vector<bootstrap::Wait> waits() const;

  /// When the longest of those began that has a number, and so cannot be a series of short ones.
  [[nodiscard]] std::optional<os::Clock::time_point> waiting_since() const;

  FlightRecorder flight_recorder;

 private:
  struct Seen {
    os::Clock::time_point first;
    std::map<int, os::Clock::time_point> last;  // for each peer
  };

  [[nodiscard]] std::vector<bootstrap::Wait> kernels_waits() const;
  void show(bootstrap::RankStatus& status) override;

  bootstrap::HostGroup& host_group_;
  device::detail::Status& words_;
  const Cluster* cluster_;
  mutable std::mutex mutex_;
  std::map<device::detail::Word, Seen> seen_;
  std::atomic<os::Clock::time_point> looked_at_{};
};

}  // namespace peerheap::runtime
