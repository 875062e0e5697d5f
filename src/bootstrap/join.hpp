#pragma once

#include <string>
#include <vector>

#include "base/os/socket.hpp"
#include "base/os/wait.hpp"
#include "bootstrap/job.hpp"
#include "bootstrap/transport.hpp"

namespace peerheap::bootstrap {

/// Where a rank listens while the job's ranks join: in the job's directory if it has one, else under an abstract name.
os::SocketAddress address_of(const Job& job, int rank);

/// Where `peerheap launch` listens once that rank's process has ended, for the job that it names so in PEERHEAP_JOB.
os::SocketAddress address_of_end(const std::string& launch, int rank);

/// Connects to every other rank of the job. Connections from another user or job, and those that send garbage or
/// nothing, are dropped. Throws Timeout, PeerLost, or Mismatch if ranks differ in version or in the job's size.
std::vector<os::Socket> join(const Job& job, const std::string& version, os::Duration timeout);

/// The same, as a transport.
std::shared_ptr<Transport> connect_ranks(const Job& job, const std::string& version, os::Duration timeout);

}  // namespace peerheap::bootstrap
