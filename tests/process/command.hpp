#pragma once

#include <sys/wait.h>

#include <array>
#include <cstdio>
#include <filesystem>
#include <string>

#include "expect.hpp"

namespace peerheap::test {

struct Outcome {
  int status;
  std::string output;  // standard error too

  [[nodiscard]] int count(const std::string& phrase) const {
    int found = 0;
    for (auto at = output.find(phrase); at != std::string::npos; at = output.find(phrase, at + 1)) ++found;
    return found;
  }
};

inline std::filesystem::path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

/// Runs a shell command, with the build's programs first on its PATH, until all that share its output have ended.
inline Outcome shell(const std::string& command) {
  const std::string line = "exec 2>&1; PATH='" + own_program().parent_path().string() + "':$PATH; " + command;
  FILE* pipe = popen(line.c_str(), "r");  // NOLINT(bugprone-command-processor)
  if (pipe == nullptr) return {-1, "cannot start a shell"};
  std::string output;
  std::array<char, 4096> chunk{};
  while (std::fgets(chunk.data(), chunk.size(), pipe) != nullptr) output += chunk.data();
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), output};
}

inline void expect_outcome(const std::string& command, int status, std::initializer_list<std::string> phrases = {}) {
  const Outcome outcome = shell(command);
  EXPECT_EQ(outcome.status, status) << command << '\n' << outcome.output;
  for (const std::string& phrase : phrases) EXPECT_THAT(outcome.output, testing::HasSubstr(phrase)) << command;
}

}  // namespace peerheap::test
