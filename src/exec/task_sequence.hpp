// Launches and copies that belong together, such as a send's, and their order among other such task sequences.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "exec/executor.hpp"

namespace peerheap::exec {

/// A task sequence starts after its stream's earlier work. An asynchronous one does not hold up the later work. Those
/// that only send have side streams of their own, so that no number of receives can keep them from starting.
enum class Placement : std::uint8_t {
  in_stream,
  brief,  ///< it waits for no peer: in the stream, unless it has to follow a task sequence elsewhere, or is captured
  async_sending,
  async_receiving,
  detached,  ///< on a side stream, and after no stream's work
};

struct TaskSequence {
  std::vector<Task> tasks;
  std::vector<std::uint64_t> keys;  // it runs after all earlier task sequences that have one of these
  Placement placement;
};

/// The end of a task sequence. It may outlive its executor.
class Completion : public Marker {
 public:
  /// Makes the stream's later work wait for it. Where there is no stream, the caller waits.
  virtual void hold(const char* operation, StreamRef stream) = 0;

  /// Whether it stands for a graph's replays, of which it knows nothing, so that it counts as passed.
  [[nodiscard]] virtual bool captured() const = 0;

  /// Whether it is a branch of a graph that depends on nothing but its stream's earlier work.
  [[nodiscard]] virtual bool is_plain_branch() const { return false; }

  /// Whether only so many task sequences depend on that branch, and the stream has captured nothing since it began.
  [[nodiscard]] virtual bool was_last_in(StreamRef /*stream*/, int /*followers*/) const { return false; }

  /// The executor's number for the last stream that was held, or 0.
  std::atomic<std::uint64_t> holds = 0;
};

/// Who goes after whom, and on which side stream. Not thread-safe.
template <class End>
class DependencyTracker {
 public:
  using Ends = std::vector<std::shared_ptr<End>>;

  /// Of each kind.
  explicit DependencyTracker(std::size_t side_streams = 0) : side_streams_(side_streams), on_side_(2 * side_streams) {}

  [[nodiscard]] Ends before(const TaskSequence& sequence) const {
    Ends ends;
    for (const std::uint64_t key : sequence.keys) {
      const auto last = last_.find(key);
      if (last != last_.end() && std::ranges::find(ends, last->second) == ends.end()) ends.push_back(last->second);
    }
    return ends;
  }

  [[nodiscard]] static bool is_async(const TaskSequence& sequence, std::uint64_t stream, const Ends& before) {
    if (sequence.placement != Placement::brief) return sequence.placement != Placement::in_stream;
    return !std::ranges::all_of(before,
                                [&](const auto& it) { return (stream != 0 && it->holds == stream) || it->passed(); });
  }

  /// If possible one that adds no wait, and of those the first, so that few are ever made.
  [[nodiscard]] std::size_t side_stream(const TaskSequence& sequence, std::uint64_t stream, const Ends& before) {
    const std::size_t first =
        sequence.placement == Placement::async_sending || sequence.placement == Placement::brief ? 0 : side_streams_;
    const std::span own = std::span(on_side_).subspan(first, side_streams_);
    auto found = std::ranges::find_if(own, [&](const auto& last) {
      return last && ((stream != 0 && last->holds == stream) || std::ranges::find(before, last) != before.end());
    });
    if (found == own.end()) found = std::ranges::find_if(own, [](const auto& last) { return !last || last->passed(); });
    return first + (found != own.end() ? static_cast<std::size_t>(found - own.begin()) : crowded_++ % side_streams_);
  }

  void note_side_stream(std::size_t index, const std::shared_ptr<End>& end) { on_side_[index] = end; }

  void note(const TaskSequence& sequence, const std::shared_ptr<End>& end) {
    if (last_.size() >= tidy_at_ && !end->captured()) tidy_at_ = 2 * (forget_passed() + 32);
    for (const std::uint64_t key : sequence.keys) last_[key] = end;
    if (sequence.keys.empty()) last_[(std::uint64_t{1} << 63) | ++keyless_] = end;  // so that it counts as in use
  }

  /// Returns how many keys are still in use.
  std::size_t forget_passed() {
    std::erase_if(last_, [](const auto& entry) { return entry.second->passed(); });
    return last_.size();
  }

 private:
  std::size_t side_streams_;
  Ends on_side_;  // the last of each side stream
  std::size_t crowded_ = 0;
  std::unordered_map<std::uint64_t, std::shared_ptr<End>> last_;
  std::uint64_t keyless_ = 0;
  std::size_t tidy_at_ = 64;
};

}  // namespace peerheap::exec
