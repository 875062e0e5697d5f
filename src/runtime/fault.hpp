// Puts a kernel's fault into words.
#pragma once

#include "bootstrap/team.hpp"
#include "peerheap/device/detail/state.hpp"

namespace peerheap::ops {

/// What to add to a Timeout, where the ranks' settings may be its cause.
struct Advice {
  const char* on_receive = "";
  const char* on_matmul = "";
  std::optional<int> blocks_that_leave_room{};
};

/// `network_error` is what NCCL has said of the connections between machines.
bootstrap::Failure explain(const device::detail::Fault& fault, const bootstrap::Team& team, bootstrap::RankSet dead,
                           const Advice& advice, const std::optional<std::string>& network_error);

}  // namespace peerheap::ops
