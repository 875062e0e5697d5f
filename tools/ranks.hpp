// How a command that needs ranks starts them as threads, where processes would not do.
#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <vector>

#include "base/os/process.hpp"
#include "peerheap/communicator.hpp"
#include "support/processor.hpp"

namespace peerheap::tool {

/// The n-th call of each rank meets the n-th of the others.
using Join = std::function<Communicator(const CommunicatorOptions& options)>;

/// The processor is handed back, to be destroyed once no rank of this process has a kernel that waits.
using RankMain = std::function<std::unique_ptr<support::Processor>(const Join& join)>;

/// Throws what the lowest rank has thrown.
void run_threads(int ranks, const RankMain& rank_main);

/// As on a GPU that they share without MPS.
bool processes_would_take_turns(Memory memory, int ranks);

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment yet

/// What ranks that are threads on one GPU need. CUDA reads it as it starts, which is before we know if they will be.
class ThreadSettings {
 public:
  ThreadSettings() {
    suggest("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    suggest("CUDA_MODULE_LOADING", "EAGER");
  }

  void withdraw() const {
    for (const char* name : added_) unsetenv(name);
  }

 private:
  void suggest(const char* name, const char* value) {
    if (!os::env(name)) setenv(added_.emplace_back(name), value, 1);
  }

  std::vector<const char*> added_;
};

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace peerheap::tool
