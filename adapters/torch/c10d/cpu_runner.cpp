// On the CPU, asynchronous calls queue for a thread of the group's. The others run on the caller's, after those.
#include <pthread.h>

#include <condition_variable>
#include <deque>

#include "runner.hpp"

namespace peerheap_torch {
namespace {

std::atomic<int> unfinished_in_process = 0;

class Queue;

class CpuWork final : public Work {
 public:
  CpuWork(std::shared_ptr<Transport> transport, const Call& call, std::shared_ptr<Queue> queue)
      : Work(std::move(transport), call), queue_(std::move(queue)) {}

  bool poll() override { return is_settled(); }
  void join() override;

 protected:
  [[nodiscard]] bool settles_by_itself() const override { return true; }

 private:
  std::shared_ptr<Queue> queue_;
};

/// A future's callback runs on the queue's thread, and may make calls or wait for them. So that thread never waits for
/// itself: it runs what is queued.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(std::shared_ptr<Transport> transport) : transport_(std::move(transport)) {}

  [[nodiscard]] bool is_own_thread() const { return served_here == this; }

  void push(Job job, c10::intrusive_ptr<Work> work) {
    const std::scoped_lock lock(mutex_);
    if (!started_) {
      std::thread([self = shared_from_this()]() mutable {
        self->serve();
        run_or_park([&] { self.reset(); });
      }).detach();
    }
    started_ = true;
    entries_.push_back({std::move(job), std::move(work)});
    ++unfinished_;
    ++unfinished_in_process;
    changed_.notify_all();
  }

  void drain() {
    if (is_own_thread()) {
      while (run_next()) {
      }
    } else if (unfinished_ != 0 && !python_is_exiting()) {
      std::unique_lock lock(mutex_);
      while (!changed_.wait_for(lock, signal_period, [this] { return unfinished_ == 0; })) {
        lock.unlock();
        check_signals();
        lock.lock();
      }
    }
  }

  /// The thread ends once the queue is empty.
  void stop() {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    changed_.notify_all();
  }

 private:
  struct Entry {
    Job job;
    c10::intrusive_ptr<Work> work;
  };

  void serve() {
    pthread_setname_np(pthread_self(), "peerheap-group");
    served_here = this;
    do {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return stopped_ || !entries_.empty(); });
    } while (run_next());
  }

  bool run_next() {
    std::unique_lock lock(mutex_);
    if (entries_.empty()) return false;
    Entry entry = std::move(entries_.front());
    entries_.pop_front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      const Untracked untracked;
      entry.job(*transport_);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    run_or_park([&] {
      entry.work->settle(failure);
      entry = {};
    });
    lock.lock();
    --unfinished_;
    --unfinished_in_process;
    changed_.notify_all();
    return true;
  }

  static inline thread_local const Queue* served_here = nullptr;

  std::shared_ptr<Transport> transport_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;
  std::atomic<int> unfinished_ = 0;  // their callbacks included, so that those come before the caller's next call
  bool started_ = false;
  bool stopped_ = false;
};

void CpuWork::join() {
  if (!is_settled() && queue_->is_own_thread()) queue_->drain();
  while (!is_settled()) {
    std::unique_lock lock(mutex_);
    if (cv_.wait_for(lock, signal_period, [this] { return completed_; })) break;
    lock.unlock();
    check_signals();
  }
  throw_if_failed();
}

class CpuRunner final : public Runner {
 public:
  explicit CpuRunner(std::shared_ptr<Transport> moves_by) : Runner(std::move(moves_by), nullptr) {}
  CpuRunner(const CpuRunner&) = delete;
  CpuRunner& operator=(const CpuRunner&) = delete;
  ~CpuRunner() override { queue_->stop(); }

  void drain() override { queue_->drain(); }

 private:
  c10::intrusive_ptr<Work> start(const Call& call, Job job) override {
    auto work = c10::make_intrusive<CpuWork>(transport, call, queue_);
    if (call.async && !queue_->is_own_thread() && !python_is_exiting()) {
      queue_->push(std::move(job), work);
      return work;
    }
    queue_->drain();
    run_here(job);
    work->settle(nullptr);
    return work;
  }

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>(transport);
};

}  // namespace

std::shared_ptr<Runner> make_cpu_runner(std::shared_ptr<Transport> transport) {
  return std::make_shared<CpuRunner>(std::move(transport));
}

void drain_cpu_runners() {
  poll_until([] { return unfinished_in_process == 0; });
}

}  // namespace peerheap_torch
