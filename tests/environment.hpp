#pragma once

#include <cstdlib>
#include <map>
#include <optional>
#include <string>

#include "base/os/process.hpp"

namespace peerheap::test {

/// Sets variables for as long as it lives.
// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs while the environment changes
class Environment {
 public:
  Environment(std::initializer_list<std::pair<const std::string, std::string>> variables) {
    for (const auto& [name, value] : variables) {
      before_[name] = os::env(name.c_str());
      setenv(name.c_str(), value.c_str(), 1);
    }
  }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment() {
    for (const auto& [name, value] : before_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

 private:
  std::map<std::string, std::optional<std::string>> before_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace peerheap::test
