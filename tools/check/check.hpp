#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "peerheap/options.hpp"

namespace peerheap::tool {

struct CheckOptions {
  std::optional<int> ranks;
  std::optional<Memory> memory;  // by default every kind
  std::string output = "peerheap-check.html";
  std::chrono::seconds deadline{90};  // for each check
  bool json = false;
  bool threads = false;
};

/// Runs as a rank if a launcher started this process. Otherwise it starts the ranks, as threads or by running
/// `own_command` for each. Returns the exit status.
int check(CheckOptions options, const std::vector<std::string>& own_command);

}  // namespace peerheap::tool
