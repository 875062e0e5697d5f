// FlashInfer's all-reduce kernels and its copy of vLLM's, for bf16 on 2, 4 or 8 ranks.
#pragma once

#include <string>
#include <vector>

#include "peerheap/peerheap.hpp"
#include "support/processor.hpp"

namespace peerheap {

struct Rows {
  int count;
  int width;
  const Buffer<std::byte>& input;  // vLLM's kernels read the peers' copies
  void* output;

  // Null for a plain all-reduce.
  void* residual = nullptr;
  void* weight = nullptr;
  void* new_residual = nullptr;

  static constexpr float eps = 1e-6F;

  [[nodiscard]] std::size_t elements() const { return static_cast<std::size_t>(count) * static_cast<unsigned>(width); }
};

struct Variant {
  std::string peer;
  std::string name;
  support::Work call;
  support::Work reset;  // puts its workspace into the state that a first call needs; local
};

class Peers {
 public:
  /// Collective. Each rank may take so many SMs.
  Peers(Communicator& comm, support::Processor& processor, std::size_t most_bytes, int multiprocessors);

  /// Every setting of every kernel that takes these rows.
  [[nodiscard]] std::vector<Variant> variants(const Rows& rows) const;

  /// Whether a wait has given up since this was last asked, as when the ranks' grids do not fit the GPU together.
  [[nodiscard]] bool gave_up() const;

 private:
  template <int ranks>
  void add_flashinfer(std::vector<Variant>& variants, const Rows& rows) const;
  template <int ranks>
  void add_vllm(std::vector<Variant>& variants, const Rows& rows) const;
  void add_two_ranks(std::vector<Variant>& variants, const Rows& rows) const;

  Communicator& comm_;
  support::Processor& processor_;
  std::size_t inbox_bytes_;
  Buffer<std::byte> flags_;
  Buffer<std::byte> staging_;
  Buffer<std::byte> inboxes_;
  std::byte* table_;
  std::byte* counters_;
};

}  // namespace peerheap
