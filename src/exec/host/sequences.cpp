#include "exec/host/sequences.hpp"

#include "base/os/wait.hpp"
#include "base/text.hpp"
#include "exec/host/cpu_queue.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {
namespace {

constexpr std::size_t host_streams_of_a_kind = 32;

std::uint64_t number_of(StreamRef stream) {
  return detail::queue_of(stream) != nullptr ? detail::queue_of(stream)->number() : 0;
}

}  // namespace

void check_cpu_stream(const char* operation, StreamRef stream) {
  if (stream.cuda() != nullptr) {
    throw InvalidArgument(text(operation, ": this communicator runs on the CPU, and was given a CUDA stream"));
  }
}

class HostSequences::End final : public Completion {
 public:
  [[nodiscard]] bool passed() const override { return over_->load(std::memory_order_acquire); }
  [[nodiscard]] bool captured() const override { return false; }

  void hold(const char* operation, StreamRef stream) override {
    check_cpu_stream(operation, stream);
    if (detail::queue_of(stream) == nullptr) {
      os::poll_unless_interrupted([this] { return passed(); });
    } else if (holds != number_of(stream)) {
      detail::queue_of(stream)->push([over = over_] { await(*over); });
      holds = number_of(stream);
    }
  }

  void await() const { await(*over_); }

  void pass() { over_->store(true, std::memory_order_release); }

 private:
  static void await(const std::atomic<bool>& over) {
    os::poll_to_the_end([&] { return over.load(std::memory_order_acquire); });
  }

  std::shared_ptr<std::atomic<bool>> over_ = std::make_shared<std::atomic<bool>>(false);
};

HostSequences::HostSequences() : side_streams_(2 * host_streams_of_a_kind), dependencies_(host_streams_of_a_kind) {}

HostSequences::~HostSequences() {
  for (const auto& queue : side_streams_) {
    if (queue) queue->stop();
  }
}

std::shared_ptr<Completion> HostSequences::add(const char* operation, const TaskSequence& sequence, StreamRef stream,
                                               std::function<void()> work) {
  std::unique_lock lock(mutex_);
  auto before = dependencies_.before(sequence);
  const auto end = std::make_shared<End>();
  detail::CpuQueue* queue = detail::queue_of(stream);
  std::optional<std::size_t> side;
  if (DependencyTracker<End>::is_async(sequence, number_of(stream), before)) {
    side = dependencies_.side_stream(sequence, number_of(stream), before);
    if (!side_streams_[*side]) side_streams_[*side] = detail::CpuQueue::start();
    if (queue != nullptr) queue->push([start = before.emplace_back(std::make_shared<End>())] { start->pass(); });
    queue = side_streams_[*side].get();
  } else if (queue == nullptr && detail::CpuQueue::inside_task() &&
             !std::ranges::all_of(before, [](const auto& earlier) { return earlier->passed(); })) {
    throw InvalidArgument(text(operation, ": a CpuStream's task could wait for ever for an earlier message with this ",
                               "tag that is queued behind it; pass the stream instead"));
  }

  if (!side) end->holds = number_of(stream);

  auto task = [this, before = std::move(before), work = std::move(work), end] {
    for (const auto& earlier : before) earlier->await();
    work();
    end->pass();
    --pending_;
  };
  ++pending_;
  if (queue != nullptr) queue->push(std::move(task));
  dependencies_.note(sequence, end);
  if (side) dependencies_.note_side_stream(*side, end);
  lock.unlock();
  if (queue == nullptr) task();  // NOLINT(bugprone-use-after-move): not in that case
  return end;
}

}  // namespace peerheap::exec
