#include "base/os/shared_thread.hpp"

#include <utility>

#include "base/os/process.hpp"

namespace peerheap::os {

SharedThread::Task::Task(SharedThread& thread, std::function<void(bool)> run) : thread_(thread), run_(std::move(run)) {
  std::list<Task*> own{this};
  place_ = own.begin();
  const std::scoped_lock lock(thread.mutex_);
  if (thread.tasks_.empty())
    thread.thread_ = start_thread(thread.name_, [&thread, life = thread.life_] { thread.serve(life); });
  thread.tasks_.splice(thread.tasks_.end(), own);
}

SharedThread::Task::~Task() {
  std::unique_lock lock(thread_.mutex_);
  thread_.returned_.wait(lock, [this] { return thread_.running_ != this; });
  if (woken_) std::erase(thread_.woken_, this);
  if (thread_.next_ == place_) ++thread_.next_;
  thread_.tasks_.erase(place_);
  if (!thread_.tasks_.empty()) return;
  ++thread_.life_;
  std::thread last = std::move(thread_.thread_);
  thread_.wanted_.notify_all();
  lock.unlock();
  last.join();
}

void SharedThread::Task::wake() {
  const std::scoped_lock lock(thread_.mutex_);
  if (!std::exchange(woken_, true)) thread_.woken_.push_back(this);
  thread_.wanted_.notify_all();
}

void SharedThread::Task::run_by(Clock::time_point time) {
  const std::scoped_lock lock(thread_.mutex_);
  if (time >= thread_.due_) return;
  thread_.due_ = time;
  thread_.wanted_.notify_all();
}

void SharedThread::serve(std::uint64_t life) {
  std::unique_lock lock(mutex_);
  while (life_ == life) {
    if (!woken_.empty()) {
      Task& task = *woken_.front();
      woken_.pop_front();
      task.woken_ = false;
      run(task, true, lock);
    } else if (next_ != tasks_.end()) {
      run(**next_++, false, lock);
    } else if (period_ && Clock::now() >= due_) {
      next_ = tasks_.begin();
      due_ = Clock::now() + std::max(*period_, std::min(Duration(tasks_.size() / 5), longest_period_));
    } else {
      period_ ? (void)wanted_.wait_until(lock, Clock::time_point(due_)) : wanted_.wait(lock);
    }
  }
}

void SharedThread::run(Task& task, bool woken, std::unique_lock<std::mutex>& lock) {
  running_ = &task;
  lock.unlock();
  task.run_(woken);
  lock.lock();
  running_ = nullptr;
  returned_.notify_all();
}

}  // namespace peerheap::os
