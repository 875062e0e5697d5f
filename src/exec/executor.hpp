// Runs a protocol's kernels on streams, for one rank of one communicator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "exec/task.hpp"
#include "peerheap/stream.hpp"

namespace peerheap::exec {

struct TaskSequence;
class Schedule;
class Completion;

/// Stands for work that was queued at some moment.
class Marker {
 public:
  virtual ~Marker() = default;
  [[nodiscard]] virtual bool passed() const = 0;
};

/// Thread-safe.
class Executor {
 public:
  virtual ~Executor() = default;

  /// Throws InvalidArgument if the stream is of the wrong kind.
  virtual void launch(const char* operation, const Launch& launch, StreamRef stream) = 0;

  /// See task_sequence.hpp. On the CPU, one that is to go in the stream and has none runs at once.
  virtual std::shared_ptr<Completion> launch(const char* operation, const TaskSequence& sequence, StreamRef stream) = 0;

  /// See schedule.hpp. Gives a Completion if the schedule is joined later. Only collectives may have side stream slots
  /// or matmuls.
  virtual std::shared_ptr<Completion> launch(const char* operation, Schedule schedule, StreamRef stream) = 0;

  static constexpr std::size_t background_streams = 3;

  /// Runs a kernel on one of those, once a task sequence has ended if one is given. Nothing is queued behind it to tell
  /// of its end, and it does not count for `idle`.
  virtual void launch_in_background(const Launch& launch, std::size_t stream,
                                    const std::shared_ptr<Completion>& after) = 0;
  [[nodiscard]] virtual bool background_idle() noexcept = 0;

  /// Keeps an object for as long as the graph that the stream captures, or an instance of it, exists. Its destructor
  /// must make no CUDA call.
  virtual void keep_with_graph(std::shared_ptr<const void> object, StreamRef stream) = 0;

  /// Throws InvalidArgument, naming the argument, if kernels cannot reach this ordinary memory.
  virtual void check_reachable(const char* operation, const char* argument, const void* data, std::size_t bytes,
                               StreamRef stream) const = 0;

  /// Which capture of a graph the stream is in, if any.
  [[nodiscard]] virtual std::optional<std::uint64_t> capture_of(StreamRef stream) const = 0;

  /// Waits for all work in the stream, whoever queued it, or until the thread is interrupted.
  virtual void synchronize(StreamRef stream) = 0;

  /// Whether everything that `launch` queued outside graphs has run.
  [[nodiscard]] virtual bool idle() noexcept = 0;

  /// Whether a graph has ever captured something of this executor's, which may then run at any time.
  [[nodiscard]] virtual bool has_graphs() const noexcept = 0;

  /// Marks the work queued so far on all streams of this rank's processor, users' kernels and graphs included.
  [[nodiscard]] virtual std::shared_ptr<const Marker> mark_all_streams() = 0;

  /// Memory next to the processor, for its kernels alone. It may be dropped while queued work uses it.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate_uninitialized(std::size_t bytes) = 0;

  /// The same, zeroed.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_private(std::size_t bytes) {
    auto memory = allocate_uninitialized(bytes);
    clear(memory.get(), bytes);
    return memory;
  }

  /// Zeroed host memory that running kernels can read and write.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate_mailbox(std::size_t bytes) = 0;

  /// Set-up writes to memory that kernels use. They are complete on return, and wait for no stream.
  virtual void write(void* destination, const void* source, std::size_t bytes) = 0;
  virtual void clear(void* destination, std::size_t bytes) = 0;
};

}  // namespace peerheap::exec
