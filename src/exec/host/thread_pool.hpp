#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace peerheap::exec {

/// Threads that run the blocks of one launch side by side, since blocks may wait for each other through their peers.
class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// Runs `job(0)` on the caller's thread and `job(1)` to `job(count - 1)` on others, and waits for all.
  void run(int count, const std::function<void(int)>& job);

 private:
  void serve(int index, std::uint64_t seen);

  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  std::vector<std::thread> threads_;
  const std::function<void(int)>* job_ = nullptr;
  std::uint64_t round_ = 0;
  int count_ = 0;
  int running_ = 0;
  bool stopping_ = false;
};

}  // namespace peerheap::exec
