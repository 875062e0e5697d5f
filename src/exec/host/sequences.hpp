#pragma once

#include <functional>
#include <mutex>

#include "exec/task_sequence.hpp"

namespace peerheap::exec {

/// Puts task sequences on CpuStreams, or runs them on the caller's thread.
class HostSequences {
 public:
  HostSequences();
  HostSequences(const HostSequences&) = delete;
  HostSequences& operator=(const HostSequences&) = delete;
  ~HostSequences();

  /// `work` runs the task sequence's tasks.
  std::shared_ptr<Completion> add(const char* operation, const TaskSequence& sequence, StreamRef stream,
                                  std::function<void()> work);

  /// Once it is, this object may be destroyed.
  [[nodiscard]] bool idle() const { return pending_ == 0; }

 private:
  class End;

  std::atomic<std::size_t> pending_ = 0;
  std::mutex mutex_;
  std::vector<std::shared_ptr<detail::CpuQueue>> side_streams_;
  DependencyTracker<End> dependencies_;
};

/// Throws InvalidArgument for a CUDA stream.
void check_cpu_stream(const char* operation, StreamRef stream);

}  // namespace peerheap::exec
