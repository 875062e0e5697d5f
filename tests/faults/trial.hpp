// One random program with one fault, all drawn from a seed.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

#include "faults/shortage.hpp"
#include "peerheap/options.hpp"

namespace peerheap::test {

using Clock = std::chrono::steady_clock;

enum class Fault : std::uint8_t { death, stop, disagreement, unread, shortage };

/// Shared by a trial's processes.
struct Notes {
  std::atomic<int> victim = 0;  // its process
  std::atomic<bool> scribbled = false;
  std::atomic<Clock::time_point> struck{};
  std::atomic<Clock::duration> slowest_report{};
};

struct Trial {
  Trial(std::uint64_t trial_seed, Memory kind);

  /// One rank's whole life. Throws unless it saw right values and the right error, went on, and left nothing behind.
  void run_rank(int rank, Notes& notes) const;

  [[nodiscard]] std::string name() const;

  std::uint64_t seed;
  Memory memory;
  int ranks;
  int victim;
  int quiet_rounds;  // before the fault
  Fault fault;
  Resource resource;  // of a shortage
  std::chrono::milliseconds deadline{20'000};
};

}  // namespace peerheap::test
