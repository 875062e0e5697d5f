#pragma once

#include <optional>
#include <string>

#include "runtime/status_reporter.hpp"

namespace peerheap::runtime {

/// PEERHEAP_REPORT_AFTER, or else a minute. Throws InvalidArgument if that is malformed.
os::Duration time_to_report();

/// Says once who waits for whom, when a wait has been long. Of all ranks, the one that has waited longest does.
class StallReport {
 public:
  StallReport(bootstrap::HostGroup& host_group, const StatusReporter& waits)
      : host_group_(host_group), reporter_(waits) {}

  /// Call it now and then. It never waits, and gives the report when it is due.
  std::optional<std::string> poll();

 private:
  bootstrap::HostGroup& host_group_;
  const StatusReporter& reporter_;
  os::Duration after_ = time_to_report();
  os::Clock::time_point reported_;  // the start of that wait
  os::Clock::time_point asked_at_;
  std::uint64_t question_ = 0;
};

}  // namespace peerheap::runtime
