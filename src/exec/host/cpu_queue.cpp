#include "exec/host/cpu_queue.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/os/process.hpp"
#include "base/os/wait.hpp"
#include "peerheap/errors.hpp"

namespace peerheap {
namespace detail {
namespace {

thread_local bool serving = false;

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<CpuQueue>> queues;
};

class QueuesMarker final : public exec::Marker {
 public:
  void add(const std::shared_ptr<CpuQueue>& queue) { marks_.emplace_back(queue, queue->pushed()); }

  [[nodiscard]] bool passed() const override {
    return std::ranges::all_of(marks_, [](const auto& mark) { return mark.first->finished() >= mark.second; });
  }

 private:
  std::vector<std::pair<std::shared_ptr<CpuQueue>, std::uint64_t>> marks_;
};

}  // namespace

std::shared_ptr<CpuQueue> CpuQueue::start() {
  auto queue = std::make_shared<CpuQueue>();
  auto& registry = os::per_process<Registry>();
  const std::scoped_lock lock(registry.mutex);
  std::erase_if(registry.queues, [](const auto& known) { return known.expired(); });
  registry.queues.push_back(queue);
  os::start_thread("peerheap-stream", [queue] { queue->serve(); }).detach();
  return queue;
}

std::shared_ptr<const exec::Marker> CpuQueue::mark_all() {
  auto marker = std::make_shared<QueuesMarker>();
  auto& registry = os::per_process<Registry>();
  const std::scoped_lock lock(registry.mutex);
  for (const auto& known : registry.queues) {
    if (const auto queue = known.lock()) marker->add(queue);
  }
  return marker;
}

void CpuQueue::push(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++pushed_;
  changed_.notify_one();
}

void CpuQueue::wait_for_queued() {
  os::poll_unless_interrupted([this, target = pushed()] { return finished() >= target; });
}

std::exception_ptr CpuQueue::take_exception() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(exception_, nullptr);
}

void CpuQueue::stop() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
}

bool CpuQueue::inside_task() { return serving; }

void CpuQueue::serve() {
  serving = true;
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exception_ptr thrown;
    try {
      task();
    } catch (...) {
      thrown = std::current_exception();
    }
    task = nullptr;
    lock.lock();
    if (!exception_) exception_ = std::exchange(thrown, nullptr);
    ++finished_;
  }
}

}  // namespace detail

CpuStream::CpuStream() : queue_(detail::CpuQueue::start()) {}

CpuStream::~CpuStream() { queue_->stop(); }

void CpuStream::enqueue(std::function<void()> task) {
  if (!task) throw InvalidArgument("CpuStream::enqueue: the task is empty");
  queue_->push(std::move(task));
}

void CpuStream::synchronize() {
  queue_->wait_for_queued();
  if (const auto thrown = queue_->take_exception()) std::rethrow_exception(thrown);
}

}  // namespace peerheap
