// Puts a kernel's fault into words.
#pragma once

#include "bootstrap/host_group.hpp"
#include "peerheap/device/detail/state.hpp"

namespace peerheap::runtime {

/// What to add to a Timeout, where the ranks' settings may be its cause.
struct TimeoutHint {
  const char* on_receive = "";
  const char* on_matmul = "";
  std::optional<int> blocks_that_leave_room{};
};

/// `network_error` is what NCCL has said of the connections between machines.
bootstrap::Failure explain(const device::detail::Fault& fault, const bootstrap::HostGroup& host_group,
                           bootstrap::RankSet dead, const TimeoutHint& hint,
                           const std::optional<std::string>& network_error);

}  // namespace peerheap::runtime
