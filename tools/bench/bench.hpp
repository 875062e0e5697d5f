#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "peerheap/all_reduce.hpp"
#include "peerheap/options.hpp"

namespace peerheap::tool {

enum class Buffers : std::uint8_t { ordinary, symmetric };

inline const char* to_string(Buffers buffers) { return buffers == Buffers::ordinary ? "ordinary" : "symmetric"; }

/// DeepSeek-V3's by default.
struct ExpertShape {
  std::vector<std::size_t> tokens{1, 16, 128};
  int experts = 256;
  int top_k = 8;
  std::size_t hidden = 7168;
};

/// Every combination of the lists is measured.
struct BenchOptions {
  std::string operation;
  std::optional<int> ranks;
  std::vector<int> machines;
  std::vector<std::size_t> sizes;
  bool apex_shapes = false;
  ExpertShape expert_shape;
  std::vector<Buffers> buffers{Buffers::symmetric};
  std::vector<Algorithm> algorithms{Algorithm::automatic};
  std::vector<int> max_blocks{0};
  Memory memory = Memory::automatic;
  std::optional<DataType> type;
  bool threads = false;
  bool eager = false;
  bool no_dependent_launch = false;
  bool no_nccl = false;
  bool drop_in = false;  // races peerheap's own libnccl.so.2 in NCCL's place
  int nccl_blocks = 0;
  bool json = false;
  bool brief = false;                      // shorter runs, which are enough to rank algorithms
  std::optional<std::string> tuning_file;  // for `peerheap tune`, which measures its own operations
};

/// Runs as a rank if a launcher started this process. Otherwise it starts the ranks, as threads or by running
/// `own_command` for each. Returns the exit status.
int bench(const BenchOptions& options, const std::vector<std::string>& own_command);

}  // namespace peerheap::tool
