#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "base/os/process.hpp"
#include "base/os/wait.hpp"
#include "exec/executor.hpp"

namespace peerheap::detail {

/// The queue behind a CpuStream. Its thread shares ownership, so that it can outlive the stream.
class CpuQueue {
 public:
  static std::shared_ptr<CpuQueue> start();

  /// Marks the tasks that all queues of the process hold now.
  static std::shared_ptr<const exec::Marker> mark_all();

  /// Calls `free` once those tasks have run, since they may use what it frees. It does not wait.
  template <class Free>
  static void free_after_queued_work(const Free& free) noexcept {
    try {
      const auto queued = mark_all();
      const auto wait_and_free = [=] {
        os::poll_until([&] { return queued->passed(); });
        free();
      };
      queued->passed() ? free() : os::start_thread("peerheap-free", wait_and_free).detach();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): keeping the memory is the safe side
    }
  }

  /// Whether the caller is one of the tasks of any queue.
  [[nodiscard]] static bool inside_task();

  void push(std::function<void()> task);
  void wait_for_queued();
  std::exception_ptr take_exception();

  /// Lets the thread end once the queue is empty.
  void stop();

  /// Unlike an address, it is never reused. It is not 0.
  [[nodiscard]] std::uint64_t number() const { return number_; }
  [[nodiscard]] std::uint64_t pushed() const { return pushed_; }
  [[nodiscard]] std::uint64_t finished() const { return finished_; }

 private:
  void serve();

  static inline std::atomic<std::uint64_t> made = 0;

  std::uint64_t number_ = ++made;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::exception_ptr exception_;
  std::atomic<std::uint64_t> pushed_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  bool stopping_ = false;
};

}  // namespace peerheap::detail
