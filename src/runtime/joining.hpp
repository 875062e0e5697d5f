// How ranks come together, up to the point where each machine has its host group.
#pragma once

#include "bootstrap/job.hpp"
#include "nccl/comm.hpp"
#include "runtime/topology.hpp"

namespace peerheap::detail {
class Context;
}

namespace peerheap::runtime {

struct BootstrapResult {
  std::unique_ptr<bootstrap::HostGroup> host_group;
  Topology topology;
  std::shared_ptr<nccl::Comm> hosts{};  // of all machines; null if there is one
};

/// For ranks that all reach each other through `transport`. Their host ids may still part them.
BootstrapResult join_on_one_machine(std::shared_ptr<bootstrap::Transport> transport, int rank, int size,
                                    const CommunicatorOptions& options);

/// For ranks that are processes, on any number of machines. `all_gather` is empty if a launcher started them.
/// `on_joined` is called once the ranks of a job on one machine have all been reached.
BootstrapResult join_processes(const bootstrap::Job& job, const AllGather& all_gather,
                               const CommunicatorOptions& options, const std::function<void()>& on_joined);

/// Communicator::split. Call it inside `with_host_group`.
std::optional<BootstrapResult> split_by_color(detail::Context& parent, bootstrap::HostGroup& host_group,
                                              std::optional<int> color, int key);

/// The second half of Communicator::shrink where the ranks span machines. `survivors` are those of this machine, and
/// get their numbers among all. Gives their communicator for the hosts, or null if no other machine is left.
std::shared_ptr<nccl::Comm> join_other_survivors(detail::Context& parent, const bootstrap::HostGroup& before,
                                                 bootstrap::HostGroup& survivors, os::Clock::time_point deadline);

/// What tells this rank's machine from others that look the same.
std::string host_id_of(const CommunicatorOptions& options);

}  // namespace peerheap::runtime
