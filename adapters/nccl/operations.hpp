// NCCL's collectives, made of peerheap's. Counts are in elements.
#pragma once

#include "types.hpp"

namespace peerheap_nccl {

/// The tag of ncclSend and ncclRecv. With one tag, a pair's messages match in order, as in NCCL.
inline constexpr int program_tag = 0;

struct Operation {
  void all_reduce(const Reduction& reduction) const;
  void reduce(const Reduction& reduction, int root) const;
  void reduce_scatter(const Reduction& reduction) const;
  void broadcast(int root) const;
  void all_gather() const;
  void all_to_all() const;
  void gather(int root) const;
  void scatter(int root) const;

  const Comm& comm;
  const void* input;
  void* output;
  std::size_t count;
  Type type;
  Stream stream;
  peerheap_collective_options options;

 private:
  /// The address of an element.
  [[nodiscard]] void* at(const void* array, std::size_t index) const;
  void copy(const void* from, void* to, std::size_t elements, const Reduction& reduction = {}) const;
  void swap_with_root(int root, peerheap_direction of_root, const void* whole, const void* part) const;
};

}  // namespace peerheap_nccl
