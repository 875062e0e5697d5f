// Tasks that overlap, such as a matmul's and the copies that feed it.
//
// They are listed in an order in which they could run one after the other, on all ranks. So nothing deadlocks if they
// do: on the CPU, with one CUDA work queue, or when loading a kernel makes the host wait for the GPU.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <utility>
#include <vector>

#include "exec/task.hpp"

namespace peerheap::exec {

/// A stream slot's tasks run in order. The first is the caller's stream; the others start where that was before the
/// call.
enum class StreamSlot : std::uint8_t { own, side, second_side };
inline constexpr std::size_t stream_slot_count = 3;

class Schedule {
 public:
  /// Names a task. `none` has always passed.
  using Mark = std::size_t;
  static constexpr Mark none = SIZE_MAX;

  struct Entry {
    Task task;
    StreamSlot stream_slot;
    std::vector<Mark> after;  // on other stream slots
    bool awaited = false;
  };

  enum class Join : std::uint8_t {
    in_stream,  ///< the stream's later work waits for all stream slots
    later,      ///< it waits for its own, which only the first tasks may be on, and a Completion stands for the rest
  };

  explicit Schedule(Ordering ordering = Ordering::collective, Join join = Join::in_stream)
      : ordering_(ordering), join_(join) {}
  Schedule(const Schedule&) = delete;
  Schedule(Schedule&&) = default;
  Schedule& operator=(const Schedule&) = delete;
  Schedule& operator=(Schedule&&) = delete;
  ~Schedule() = default;

  /// A launch's arguments are copied, and its own ordering does not count.
  Mark add(Task task, StreamSlot stream_slot = StreamSlot::own, std::initializer_list<Mark> after = {}) {
    if (auto* launch = std::get_if<Launch>(&task)) {
      const auto* args = static_cast<const std::byte*>(launch->args);
      launch->args = arguments_.emplace_back(args, args + launch->args_bytes).data();
    }
    Entry entry{std::move(task), stream_slot, {}};
    std::vector<Mark> marks = std::exchange(pending_.at(static_cast<std::size_t>(stream_slot)), {});
    marks.insert(marks.end(), after);
    for (const Mark mark : marks) {
      if (mark == none || entries_[mark].stream_slot == stream_slot) continue;
      entries_[mark].awaited = true;
      entry.after.push_back(mark);
    }
    entries_.push_back(std::move(entry));
    return entries_.size() - 1;
  }

  /// Makes the next task of a stream slot wait for `mark`, whoever adds it.
  void wait(StreamSlot stream_slot, Mark mark) { pending_.at(static_cast<std::size_t>(stream_slot)).push_back(mark); }

  /// The task that was added last.
  [[nodiscard]] Mark last() const { return entries_.empty() ? none : entries_.size() - 1; }

  /// Once a barrier has failed, nothing orders one rank's copies against another's reads. The CPU asks before each copy
  /// and leaves it out. A GPU cannot, so its kernels discard what they may have read.
  void set_failure_check(std::function<bool()> failed) { failed_ = std::move(failed); }
  [[nodiscard]] bool has_failed() const { return failed_ && failed_(); }

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] Ordering ordering() const { return ordering_; }
  [[nodiscard]] Join join() const { return join_; }

 private:
  Ordering ordering_;
  Join join_;
  std::function<bool()> failed_;
  std::vector<Entry> entries_;
  std::array<std::vector<Mark>, stream_slot_count> pending_;
  std::vector<std::vector<std::byte>> arguments_;
};

}  // namespace peerheap::exec
