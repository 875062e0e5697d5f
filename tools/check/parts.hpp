// The checks themselves. Those with a communicator are collective, and `hosts` has the same ranks as it. Each throws
// for a fault, on one rank or on all.
#pragma once

#include "check/findings.hpp"
#include "peerheap/communicator.hpp"
#include "support/hosts.hpp"
#include "support/processor.hpp"

namespace peerheap::tool {

/// Runs every operation, by each of its algorithms, and compares it with its reference. Says what it has done.
std::string verify_operations(Communicator& comm, Communicator& hosts, support::Processor& processor, bool in_graphs);

/// Gives the links from this rank to the later ones of its machine.
std::vector<LinkFigures> measure_pairs(Communicator& comm, Communicator& hosts);

/// Starts a job of two ranks on this machine, one of which is killed. Local.
Finding lose_a_rank(Memory memory);

/// What the ranks of that job run.
inline constexpr const char* losing_command = "check-loss";
int run_losing_rank();

/// Between set-up and kernels that wait, since among threads on one GPU the one can hold up the other for good.
inline void meet_if_threads(Communicator& hosts) {
  if (detail::context_of(hosts).topology().neighbours.in_process > 1) support::meet(hosts);
}

/// The ranks of this machine, or nothing if `comm` has no others.
inline std::optional<Communicator> split_by_machine(Communicator& comm) {
  return comm.machines() > 1 ? comm.split(comm.machine_of(comm.rank())) : std::nullopt;
}

}  // namespace peerheap::tool
