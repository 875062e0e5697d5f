#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include "base/os/wait.hpp"

namespace peerheap::os {

/// One thread for the same job of all communicators. It exists only while it has a task. Thread-safe.
class SharedThread {
 public:
  /// `run` is called after each `wake`, and once a period if there is one. It must not throw, or wait for a peer.
  class Task {
   public:
    Task(SharedThread& thread, std::function<void(bool woken)> run);
    Task(const Task&) = delete;
    Task& operator=(const Task&) = delete;

    /// Waits for a call that is under way.
    ~Task();

    void wake();

    /// Ends this period early, at that time.
    void run_by(Clock::time_point time);

   private:
    friend SharedThread;
    SharedThread& thread_;
    std::function<void(bool)> run_;
    std::list<Task*>::iterator place_;
    bool woken_ = false;
  };

  /// With hundreds of tasks the period grows, up to `longest_period`, so that the thread stays all but idle.
  SharedThread(const char* name, std::optional<Duration> period, Duration longest_period = {})
      : name_(name), period_(period), longest_period_(longest_period) {}

 private:
  void serve(std::uint64_t life);
  void run(Task& task, bool woken, std::unique_lock<std::mutex>& lock);

  const char* name_;
  std::optional<Duration> period_;
  Duration longest_period_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::condition_variable returned_;
  std::list<Task*> tasks_;
  std::list<Task*>::iterator next_ = tasks_.end();  // in this period's round
  std::deque<Task*> woken_;
  Clock::time_point due_;  // the next round
  Task* running_ = nullptr;
  std::uint64_t life_ = 0;  // the number of the thread that is to serve
  std::thread thread_;
};

}  // namespace peerheap::os
