#pragma once

#include "bench/measure.hpp"
#include "tuning/tuning_file.hpp"

namespace peerheap::tool {

/// The file to write. Throws now if that would lose what it holds.
std::string prepare_to_tune(const std::optional<std::string>& chosen);

/// Collective. Rank 0 adds the results to the file, and prints them.
void tune(const BenchOptions& options, Communicator& comm, Communicator& hosts, support::Processor& processor);

}  // namespace peerheap::tool
