#pragma once

#include <optional>

#include "peerheap/all_reduce.hpp"

namespace peerheap {

/// All are float16, bfloat16 or float32, of one type. `weight` is one row, of at most 256 KiB, and the others have any
/// number of such rows. `output` may be `input`, and `residual_output` may be `residual`; nothing else that is written
/// may overlap. `input` and `output` follow the rules of `all_reduce`.
struct RmsNormArrays {
  ConstArrayRef input;
  ConstArrayRef residual;
  ConstArrayRef weight;
  ArrayRef output;
  ArrayRef residual_output;

  /// If given, it also gets `output / fp8_scale` in float8_e4m3fn, where what is too large becomes 448 with its sign.
  std::optional<ArrayRef> fp8_output{};
  ConstArrayRef fp8_scale{};  ///< one float32, which is read when the call runs
};

struct RmsNormOptions {
  float eps = 1e-6F;
  Algorithm algorithm = Algorithm::automatic;  ///< of the all-reduce; the same on all ranks, like the next
  int max_blocks = 0;
};

/// The step between the blocks of a tensor-parallel transformer. Collective, and stream-ordered like `all_reduce`.
///
///     residual_output = all_reduce(input) + residual
///     output          = residual_output / sqrt(mean(residual_output^2) + eps) * weight   for each row
///
/// The sum and each of the two results are worked out in fp32 and rounded once. A row's bits depend neither on the rows
/// around it nor on the algorithm. The GPU's `output` may differ from the CPU's in the last place.
void all_reduce_rms_norm(Communicator& comm, const RmsNormArrays& arrays, StreamRef stream = {},
                         const RmsNormOptions& options = {});

}  // namespace peerheap
