// What `peerheap check` has found, and the forms that it gives it in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/report.hpp"

namespace peerheap::tool {

enum class Outcome : std::uint8_t { passed, skipped, warning, failed };

struct Finding {
  std::string check;
  Outcome outcome;
  std::string detail;
};

/// Between two ranks of one machine, which both send at once.
struct LinkFigures {
  int first;
  int second;
  std::string kind;
  double latency_microseconds;
  double gigabytes_per_second;  // each way
};

struct Findings {
  std::string hardware;
  int ranks = 0;
  int machines = 1;
  bool on_gpu = false;
  bool shared_gpu = false;
  std::vector<Finding> checks{};
  std::vector<LinkFigures> links{};
  std::vector<Row> race{};  // of all-reduce, on ordinary memory
  std::string race_setting{};
  std::string nccl{};  // its version, or why it did not run

  [[nodiscard]] std::size_t failures() const;

  /// A few plain sentences.
  [[nodiscard]] std::string verdict() const;
};

const char* to_string(Outcome outcome);

/// With two or three digits that count, such as "1.96" or "207".
std::string rounded(double value);

std::string to_text(const Findings& findings);
std::string to_json(const Findings& findings);
std::string to_html(const Findings& findings);

}  // namespace peerheap::tool
