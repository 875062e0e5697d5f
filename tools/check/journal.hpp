#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/os/wait.hpp"
#include "check/check.hpp"
#include "check/findings.hpp"
#include "check/private_names.hpp"

namespace peerheap::tool {

/// Keeps a rank's findings, and on rank 0 prints and reports them. If a check outlasts the deadline, as NCCL or a
/// driver may make it, this reports what there is and ends the process.
class Journal {
 public:
  Journal(const CheckOptions& options, Findings setting, PrivateNames names, bool reports);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  /// Starts the clock, until the next `note`.
  void begin(std::string check, Outcome if_late);
  void note(Finding finding);

  /// For figures, which are no check's outcome.
  void update(const std::function<void(Findings&)>& change);
  [[nodiscard]] std::size_t failures();

  /// Returns the exit status, which only rank 0 gives.
  int report();

 private:
  void watch();
  void add(Finding finding);
  int write_report();

  const CheckOptions& options_;
  PrivateNames names_;
  bool reports_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Findings findings_;
  std::optional<Finding> if_late_;
  os::Clock::time_point due_;
  bool ended_ = false;
  std::thread watcher_{[this] { watch(); }};
};

}  // namespace peerheap::tool
