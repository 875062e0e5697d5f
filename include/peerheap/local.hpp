// What one rank does by itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "peerheap/array_ref.hpp"
#include "peerheap/communicator.hpp"
#include "peerheap/stream.hpp"

namespace peerheap {

struct CopyOptions {
  /// One value of the arrays' type, by which each is multiplied. The type must not be `byte` or complex.
  const void* factor = nullptr;

  /// Whether `factor` lies where the arrays do, and is read in stream order. Otherwise the call reads it on the host.
  bool factor_in_stream = false;
};

/// It runs in order with the communicator's collectives, whatever their streams. The arrays are the same or apart.
void copy(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream = {},
          const CopyOptions& options = {});

/// The calling thread's CUDA device, which is 0 until it chooses one. Nothing if communicators run on the CPU by
/// default.
std::optional<int> current_gpu();

/// As `cudaSetDevice`, for code that does not link the CUDA runtime.
void set_current_gpu(int gpu);

/// Equal in the processes that count as being on one machine.
std::uint64_t machine_fingerprint();

/// Memory on that GPU or on the CPU, which belongs to no communicator until `make_symmetric`. Each block holds a file
/// descriptor. Throws OutOfMemory. Work that is queued stays safe when it is freed. As with `cudaFree`, no thread may
/// be capturing a graph then.
[[nodiscard]] void* allocate_block(std::optional<int> gpu, std::size_t bytes);
void free_block(void* block) noexcept;

/// Pairs one block of each rank, and they are then a symmetric buffer. Collective; blocks the host. Fails on all ranks
/// or none: Mismatch and InvalidArgument leave the communicator usable.
void make_symmetric(Communicator& comm, void* block, std::size_t bytes);

/// Undoes that on this rank. All ranks must do it before a collective uses their blocks again.
void make_ordinary(Communicator& comm, void* block);

}  // namespace peerheap
