#pragma once

#include <array>
#include <vector>

#include "exec/cuda/blas.hpp"
#include "exec/cuda/driver.hpp"
#include "exec/cuda/first_uses.hpp"
#include "exec/task.hpp"

namespace peerheap::exec {

/// What copies to and from host memory.
enum class HostCopies : std::uint8_t { by_engine, by_kernel };

/// Puts single tasks on CUDA streams. The GPU must be current.
class CudaTasks {
 public:
  /// Loads every kernel, so that no launch has to while another rank's kernel waits.
  CudaTasks(Executor& executor, bool dependent_launch, FirstUses& first_uses, SpareStream& spare_stream);

  /// Does what may fail or take long, before anything is queued. Matmuls go one at a time.
  void prepare(const char* operation, const Task& task);

  void enqueue(const char* operation, const Task& task, cudaStream_t stream, HostCopies host_copies);
  void launch(const char* operation, const Launch& launch, cudaStream_t stream) const;

 private:
  void copy(const char* operation, const Copy& copy, cudaStream_t stream, HostCopies host_copies) const;

  Executor& executor_;
  bool dependent_launch_;
  FirstUses& first_uses_;
  SpareStream& spare_stream_;
  std::vector<CUfunction> kernels_;
  std::unique_ptr<Blas> blas_;
};

}  // namespace peerheap::exec
