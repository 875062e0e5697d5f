#pragma once

#include "base/os/wait.hpp"
#include "bootstrap/job.hpp"

namespace peerheap::bootstrap {

/// Whether all of the job's ranks turn up on this machine within `wait_limit` of each other, for a launcher that does
/// not say. Rank 0 decides, and counts only ranks that wait for its answer, so all get the same one.
bool all_ranks_are_here(const Job& job, os::Duration wait_limit);

/// Waits until all ranks of the job have called it on this machine. Returns false if `give_up` does, which is called as
/// Communicator::from_name says. Throws Timeout, PeerLost or Mismatch.
bool await_all_ranks(const Job& job, os::Duration timeout, const std::function<bool()>& give_up);

}  // namespace peerheap::bootstrap
