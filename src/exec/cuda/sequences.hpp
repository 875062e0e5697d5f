#pragma once

#include <functional>
#include <mutex>

#include "exec/cuda/completion.hpp"
#include "exec/cuda/first_uses.hpp"
#include "exec/task_sequence.hpp"

namespace peerheap::exec {

/// Puts task sequences on CUDA streams. The GPU must be current.
class CudaSequences {
 public:
  CudaSequences(CUcontext context, int work_queues, FirstUses& first_uses);

  /// `enqueue` puts the task sequence's tasks on the stream that it is given.
  std::shared_ptr<Completion> add(const TaskSequence& sequence, const StreamState& now,
                                  const std::function<void(cudaStream_t)>& enqueue);

  [[nodiscard]] bool idle();

 private:
  using End = CudaCompletion;

  CUcontext context_;
  FirstUses& first_uses_;
  std::mutex mutex_;
  Event fork_;
  std::vector<OwnedStream> side_streams_;
  DependencyTracker<End> eager_;
  DependencyTracker<End> captured_;  // in the latest capture
  std::optional<unsigned long long> capture_;
};

}  // namespace peerheap::exec
