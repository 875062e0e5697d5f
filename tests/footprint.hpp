#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "base/os/wait.hpp"
#include "base/text.hpp"

namespace peerheap::test {

/// What this process holds of the things that a communicator takes from the system.
struct Footprint {
  std::ptrdiff_t descriptors = entries("/proc/self/fd");
  std::ptrdiff_t threads = entries("/proc/self/task");
  std::ptrdiff_t shared_mappings = mappings_of("memfd:peerheap");

  /// Empty once the process is back to this, which background threads may take a moment to bring about.
  [[nodiscard]] std::string growth() const {
    Footprint now;
    const bool settled = os::poll_for(std::chrono::seconds(10), [&] {
      now = {};
      return now.descriptors <= descriptors && now.threads <= threads && now.shared_mappings <= shared_mappings;
    });
    return settled ? ""
                   : text(now.descriptors - descriptors, " descriptors, ", now.threads - threads, " threads and ",
                          now.shared_mappings - shared_mappings, " mappings");
  }

 private:
  static std::ptrdiff_t entries(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  static std::ptrdiff_t mappings_of(const char* name) {
    std::ifstream maps("/proc/self/maps");
    std::ptrdiff_t count = 0;
    for (std::string line; std::getline(maps, line);) count += line.find(name) != std::string::npos ? 1 : 0;
    return count;
  }
};

}  // namespace peerheap::test
