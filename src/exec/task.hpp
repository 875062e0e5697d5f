// The things that an executor can put on a stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <variant>

#include "kernel/kernel_id.hpp"
#include "peerheap/data_type.hpp"

struct CUstream_st;

namespace peerheap::exec {

enum class Ordering : std::uint8_t {
  stream,      ///< after the earlier work of its stream
  collective,  ///< and after the communicator's earlier collectives, on whatever stream
};

struct Launch {
  kernel::KernelId kernel;
  const void* args;
  std::size_t args_bytes;
  Ordering ordering;
  int blocks = 1;
  int threads = 32;  // a block, on a GPU
  std::uint32_t pieces = 1;
  std::uint32_t first_piece = 0;  // where the others are launched separately
  std::uint32_t end_piece = pieces;
};

/// By a copy engine, where the processor has one that suits: see CudaTasks::copy.
struct Copy {
  void* destination;
  const void* source;
  std::size_t bytes;  // in each slab
  std::size_t slabs = 1;
  std::size_t destination_pitch = 0;
  std::size_t source_pitch = 0;
};

/// Releases the stream's earlier writes by storing one aligned word of 4 or 8 bytes, with no kernel.
struct Write {
  void* word;
  std::uint64_t value;
  std::size_t bytes;
};

struct Fill {
  std::uint32_t* words;
  std::uint32_t value;
  std::size_t count;
};

/// output[rows, columns] = input[rows, depth] x weight, for each of a batch, accumulated in fp32. All are row-major.
struct Matmul {
  DataType type;
  const void* input;
  const void* weight;
  void* output;
  std::size_t rows;
  std::size_t depth;
  std::size_t columns;
  bool transposed;  // whether the weight is [columns, depth], and not [depth, columns]
  std::size_t batch = 1;
  std::size_t input_pitch = 0;  // rows from one of the batch to the next
  std::size_t output_pitch = 0;
  int multiprocessors = 0;  // how many to aim for; 0 is all

  /// With these the operands are float8_e4m3fn, and `type` is the output's.
  struct Scales {
    const float* input = nullptr;
    const float* weight = nullptr;
    bool per_row = false;  // and per column. The rows' have the output's pitch
  };
  Scales scales{};

  [[nodiscard]] DataType operand_type() const { return scales.input != nullptr ? DataType::float8_e4m3fn : type; }
};

/// A call of another library's, which enqueues on the stream that it is given. On the CPU it gets none, and runs to its
/// end. It must not throw.
struct ExternalCall {
  std::function<void(CUstream_st*)> enqueue;
};

using Task = std::variant<Launch, Copy, Write, Fill, Matmul, ExternalCall>;

}  // namespace peerheap::exec
