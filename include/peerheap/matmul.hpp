// Matmuls that overlap with the collective before or after them, for tensor-parallel layers. Both are collective.
//
// Each enqueues on `stream` and returns, and can be captured in a CUDA graph. It throws InvalidArgument before anything
// is written, or the communicator's failure if there has been one. Arrays are row-major, of float16, bfloat16 or
// float32, and products are accumulated in fp32. Nothing that is written may overlap another array.
//
// The left operand and the weights may be float8_e4m3fn instead, with scales in float32. The weights must then be
// `columns_by_depth`, their depth and columns multiples of 16, and the arrays aligned to 16 bytes. Either each operand
// has one scale, or each row and each column has. A product is multiplied by its two scales before it is rounded.
//
// A GPU uses cuBLASLt, which a communicator's first call loads, with 32 MiB for its workspace. The CPU uses a plain
// loop and overlaps nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "peerheap/all_reduce.hpp"

namespace peerheap {

/// The left operand is [batch, rows, depth], and ranks share it out by its rows. So to split a 3-D array on axis 0,
/// count its first two axes as rows; to split it on axis 1, make the first the batch.
struct MatmulShape {
  std::size_t rows = 0;  ///< of all ranks together
  std::size_t depth = 0;
  std::size_t batch = 1;

  /// How many of the rows each rank has. Without these they are spread evenly, and the first ranks take what is left.
  std::span<const std::size_t> shard_rows{};
};

enum class WeightLayout : std::uint8_t {
  depth_by_columns,
  columns_by_depth,  ///< as in torch.nn.Linear
};

/// A weight, and where the product with it goes.
struct MatmulProduct {
  ConstArrayRef weight;
  ArrayRef output;
  std::size_t columns = 0;
  WeightLayout layout = WeightLayout::depth_by_columns;
  ConstArrayRef weight_scale{};  ///< for FP8: one, or one for each column
};

/// Options must be the same on all ranks, but for a scale of `matmul_reduce_scatter`.
struct AllGatherMatmulOptions {
  /// The most rows of one rank in one matmul. With 0 the library chooses by the kind of link, and does not cut up a
  /// call that is too small to gain from it.
  std::size_t chunk_rows = 0;

  /// For FP8: one for all ranks' rows, or [batch, rows]. Gather those first if each rank has only its own.
  ConstArrayRef input_scale{};
};

struct MatmulReduceScatterOptions {
  ReduceOp op = ReduceOp::sum;
  std::size_t chunk_rows = 0;
  ConstArrayRef input_scale{};  ///< for FP8: one, or [batch, rows]
};

/// Gathers the ranks' `shard` into `gathered`, and multiplies that by each weight into [batch, rows, columns].
/// It starts on its own shard at once, and on each chunk of the others as it lands. Ranks may differ in their weights.
/// With a batch of 1, `shard` may be this rank's place in `gathered`. A symmetric `gathered` is as in `all_gather`.
void all_gather_matmul(Communicator& comm, ConstArrayRef shard, ArrayRef gathered,
                       std::span<const MatmulProduct> products, const MatmulShape& shape, StreamRef stream = {},
                       const AllGatherMatmulOptions& options = {});

inline void all_gather_matmul(Communicator& comm, ConstArrayRef shard, ArrayRef gathered,
                              std::initializer_list<MatmulProduct> products, const MatmulShape& shape,
                              StreamRef stream = {}, const AllGatherMatmulOptions& options = {}) {
  all_gather_matmul(comm, shard, gathered, std::span(products.begin(), products.size()), shape, stream, options);
}

/// Multiplies `input` by the weight into `partial`, [batch, rows, columns], and reduces all ranks' in rank order. The
/// product's output gets this rank's rows. Each chunk leaves as soon as it is made. Ranks may differ in their depth.
/// A symmetric `partial` is as the input of `reduce_scatter`.
void matmul_reduce_scatter(Communicator& comm, ConstArrayRef input, ArrayRef partial, const MatmulProduct& product,
                           const MatmulShape& shape, StreamRef stream = {},
                           const MatmulReduceScatterOptions& options = {});

}  // namespace peerheap
