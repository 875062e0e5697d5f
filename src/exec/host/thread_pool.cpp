#include "exec/host/thread_pool.hpp"

#include "base/os/interrupt.hpp"
#include "base/os/process.hpp"

namespace peerheap::exec {

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  started_.notify_all();
  for (auto& thread : threads_) thread.join();
}

void ThreadPool::run(int count, const std::function<void(int)>& job) {
  std::unique_lock lock(mutex_);
  for (int index = static_cast<int>(threads_.size()) + 1; index < count; ++index) {
    threads_.push_back(os::start_thread("peerheap-block", [this, index, seen = round_] { serve(index, seen); }));
  }
  job_ = &job;
  count_ = count;
  running_ = count - 1;
  ++round_;
  lock.unlock();
  started_.notify_all();

  job(0);
  lock.lock();
  while (!finished_.wait_for(lock, os::interrupt_period, [this] { return running_ == 0; })) {
    lock.unlock();
    os::interrupted();  // as in os::poll_to_the_end
    lock.lock();
  }
}

void ThreadPool::serve(int index, std::uint64_t seen) {
  std::unique_lock lock(mutex_);
  for (;;) {
    started_.wait(lock, [&] { return stopping_ || round_ != seen; });
    if (stopping_) return;
    seen = round_;
    if (index >= count_) continue;
    lock.unlock();
    (*job_)(index);
    lock.lock();
    if (--running_ == 0) finished_.notify_one();
  }
}

}  // namespace peerheap::exec
