// The checks themselves. Those with a communicator are collective, and `hosts` has the same ranks as it. Each throws
// for a fault, on one rank or on all.
#pragma once

#include "check/findings.hpp"
#include "peerheap/communicator.hpp"
#include "support/processor.hpp"

namespace peerheap::tool {

/// Runs every operation, by each of its algorithms, and compares it with its reference. Returns how many calls.
std::size_t verify_operations(Communicator& comm, Communicator& hosts, support::Processor& processor, bool in_graphs);

/// Gives the links from this rank to the later ones of its machine.
std::vector<LinkFigures> measure_pairs(Communicator& comm);

/// Starts a job of two ranks on this machine, one of which is killed. Local.
Finding lose_a_rank(Memory memory);

/// What the ranks of that job run.
inline constexpr const char* losing_command = "check-loss";
int run_losing_rank();

/// The ranks of this machine, or nothing if `comm` has no others.
inline std::optional<Communicator> split_by_machine(Communicator& comm) {
  return comm.machines() > 1 ? comm.split(comm.machine_of(comm.rank())) : std::nullopt;
}

}  // namespace peerheap::tool
