// Who this process is among the ranks of a job.
#pragma once

#include <string>

#include "peerheap/communicator.hpp"

namespace peerheap::bootstrap {

struct Job {
  std::string id;  // the same on all ranks, and on no other job's that runs on this machine at the same time
  int rank = 0;
  int size = 1;
  std::string launcher{};  // for people to read; empty if there is none
};

/// Throws InvalidArgument unless the rank and size can be those of a communicator.
void check_rank_and_size(const char* operation, int rank, int size);

/// Reads the variables of the innermost launcher. Throws InvalidArgument if they are malformed.
Job job_from_environment();

Job job_from_all_gather(int rank, int size, const AllGather& all_gather);

}  // namespace peerheap::bootstrap
