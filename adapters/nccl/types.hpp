// NCCL's data types and reductions, as those of the C API.
#pragma once

#include "comm.hpp"

namespace peerheap_nccl {

struct Type {
  /// Throws Error unless it is a ncclDataType_t.
  static Type of(int code);

  peerheap_dtype dtype;
  std::size_t bytes;
};

/// Throws Error unless `op` is built in, or was made for this communicator and type.
Reduction reduction_of(Comm& comm, int op, int type);

/// For reductions that multiply their input first, and may not write it. It exists once there is such a reduction.
inline constexpr std::size_t scratch_bytes = std::size_t{16} << 20;

}  // namespace peerheap_nccl
