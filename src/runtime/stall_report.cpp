#include "runtime/stall_report.hpp"

#include <climits>

#include "base/os/process.hpp"
#include "base/text.hpp"

namespace peerheap::runtime {

os::Duration time_to_report() {
  return std::chrono::seconds(os::env_integer("PEERHEAP_REPORT_AFTER", 1, INT_MAX).value_or(60));
}

std::optional<std::string> StallReport::poll() {
  const auto since = reporter_.waiting_since();
  if (!since || since == reported_ || os::Clock::now() < *since + after_) return std::nullopt;
  if (asked_at_ < *since + after_) {
    asked_at_ = os::Clock::now();
    question_ = host_group_.begin_survey();
  }
  bootstrap::Survey all = host_group_.survey(question_);
  if (!all.complete() && os::Clock::now() < asked_at_ + bootstrap::HostGroup::time_to_reply) return std::nullopt;
  reported_ = *since;

  all.ranks[static_cast<std::size_t>(host_group_.rank())] = {reporter_.waits(), bootstrap::last_refusal()};
  std::string report =
      text("a wait has lasted ", seconds(after_), ", and its deadline is ", seconds(host_group_.timeout()), ':');
  for (int rank = 0; rank < host_group_.size(); ++rank) {
    const auto theirs = all.ranks[static_cast<std::size_t>(rank)].value_or(bootstrap::RankWaits{});
    const auto is_older = [&](const bootstrap::Wait& wait) {
      return !wait.elsewhere && std::pair(wait.since, rank) < std::pair(*since, host_group_.rank());
    };
    if (rank != host_group_.rank() && std::ranges::any_of(theirs.waits, is_older)) return std::nullopt;
    report += "\n  " + all.describe(rank);
  }
  return report;
}

}  // namespace peerheap::runtime
