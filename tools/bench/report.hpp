#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

namespace peerheap::tool {

/// Of a halo or of messages.
struct CaseFigures {
  std::string shape;
  std::size_t payload_bytes;  // of those sent
  std::size_t workspace_bytes;
  double copy_microseconds;  // for a plain copy of the payload
};

struct Row {
  std::size_t bytes;
  std::string buffers;
  std::string algorithm;
  int blocks;
  std::size_t bytes_sent;
  double microseconds;
  std::optional<double> nccl_microseconds{};
  std::optional<CaseFigures> figures{};
  std::optional<double> nccl_ordinary_microseconds{};  // for collectives; the other is the best on any memory
};

struct Report {
  std::string operation;
  std::string hardware;
  std::string memory;
  std::string type;
  int ranks = 0;
  int machines = 1;  // all pretended
  bool threads = false;
  int ranks_on_gpu = 0;  // the most on any one; 0 on the CPU
  bool under_mps = false;
  bool in_graph = false;
  bool dependent_launch = false;
  std::string nccl{};  // its version and settings, or why it did not run
  std::vector<Row> rows{};
};

/// Such as "16 KiB".
std::string readable(std::size_t bytes);

void print_table(std::ostream& out, const Report& report);
void print_json(std::ostream& out, const Report& report);

}  // namespace peerheap::tool
