#include "exec/host/host_executor.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "base/os/wait.hpp"
#include "base/text.hpp"
#include "exec/cuda/gpu.hpp"
#include "exec/host/copy.hpp"
#include "exec/host/cpu_queue.hpp"
#include "exec/host/host_kernel.hpp"
#include "exec/host/matmul.hpp"
#include "exec/schedule.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {

namespace {

/// Something that calls `function` with a copy of the launch and its arguments.
template <class Function>
auto keeping_args(const Launch& launch, const Function& function) {
  const auto* args = static_cast<const std::byte*>(launch.args);
  return [function, kept = launch, copy = std::vector(args, args + launch.args_bytes)]() mutable {
    kept.args = copy.data();
    function(kept);
  };
}

bool is_wanted(const Schedule& schedule, const Schedule::Entry& entry) {
  return !std::holds_alternative<Copy>(entry.task) || !schedule.has_failed();
}

void check_not_inside_task(const char* operation, StreamRef stream) {
  if (detail::queue_of(stream) == nullptr && detail::CpuQueue::inside_task()) {
    throw InvalidArgument(text(
        operation,
        ": a CpuStream's task could wait for ever for a collective that is queued behind it; pass the stream instead"));
  }
}

}  // namespace

template <class Now, class ForLater>
void HostExecutor::issue(const char* operation, Ordering ordering, StreamRef stream, const Now& now,
                         const ForLater& for_later) {
  check_cpu_stream(operation, stream);
  const bool collective = ordering == Ordering::collective;
  if (collective) check_not_inside_task(operation, stream);
  std::unique_lock lock(issue_mutex_);
  const std::uint64_t number = issued_;
  if (!collective) ++pending_;
  if (detail::queue_of(stream) != nullptr) {
    try {
      detail::queue_of(stream)->push(
          [this, ordering, number, work = std::function(for_later())] { run_in_turn(ordering, number, work); });
    } catch (...) {
      if (!collective) --pending_;
      throw;
    }
  }
  if (collective) issued_.store(number + 1, std::memory_order_relaxed);  // a small call would feel an atomic addition
  lock.unlock();
  if (detail::queue_of(stream) == nullptr) run_in_turn(ordering, number, now);
}

template <class Work>
// NOLINTNEXTLINE(bugprone-exception-escape): a rank that cannot start a thread cannot keep its place in the order
void HostExecutor::run_in_turn(Ordering ordering, std::uint64_t number, const Work& work) noexcept {
  const bool collective = ordering == Ordering::collective;
  if (collective) os::poll_to_the_end([&] { return turn_.load(std::memory_order_acquire) == number; });
  work();
  // The executor may be destroyed after this.
  collective ? turn_.store(number + 1, std::memory_order_release) : (void)--pending_;
}

void HostExecutor::launch(const char* operation, const Launch& launch, StreamRef stream) {
  issue(
      operation, launch.ordering, stream, [&] { run(launch); },
      [&] { return keeping_args(launch, [this](const Launch& kept) { run(kept); }); });
}

std::shared_ptr<Completion> HostExecutor::launch(const char* operation, const TaskSequence& sequence,
                                                 StreamRef stream) {
  check_cpu_stream(operation, stream);
  std::vector<std::function<void()>> tasks;
  for (const Task& task : sequence.tasks) {
    if (const auto* kernel = std::get_if<Launch>(&task)) {
      tasks.emplace_back(keeping_args(*kernel, [this](const Launch& kept) { run(kept); }));
    } else {
      tasks.emplace_back([this, task] { run(task); });
    }
  }
  return sequences_.add(operation, sequence, stream, [all = std::move(tasks)]() noexcept {
    for (const auto& task : all) task();
  });
}

std::shared_ptr<Completion> HostExecutor::launch(const char* operation, Schedule schedule, StreamRef stream) {
  const auto kept = std::make_shared<const Schedule>(std::move(schedule));
  if (kept->join() == Schedule::Join::later) return launch_async(operation, kept, stream);
  auto work = [this, kept] {
    for (const Schedule::Entry& entry : kept->entries()) {
      if (is_wanted(*kept, entry)) run(entry.task);
    }
  };
  issue(operation, kept->ordering(), stream, work, [&] { return work; });
  return nullptr;
}

void HostExecutor::launch_in_background(const Launch& launch, std::size_t stream,
                                        const std::shared_ptr<Completion>& after) {
  const std::scoped_lock lock(background_mutex_);
  if (!background_.at(stream)) background_.at(stream).emplace();
  auto task = keeping_args(launch, [this, after](const Launch& kept) noexcept {
    os::poll_until([&] { return !after || after->passed(); });
    run(kept);
    --in_background_;  // the executor may be destroyed after this
  });
  ++in_background_;
  try {
    background_.at(stream)->enqueue(std::move(task));  // NOLINT(bugprone-unchecked-optional-access): see above
  } catch (...) {
    --in_background_;
    throw;
  }
}

/// The two parts take a turn each, which keeps the second behind the first.
std::shared_ptr<Completion> HostExecutor::launch_async(const char* operation,
                                                       const std::shared_ptr<const Schedule>& schedule,
                                                       StreamRef stream) {
  const auto part = [&](bool own) {
    return [this, schedule, own] {
      for (const Schedule::Entry& entry : schedule->entries()) {
        if ((entry.stream_slot == StreamSlot::own) == own && is_wanted(*schedule, entry)) run(entry.task);
      }
    };
  };
  issue(operation, Ordering::collective, stream, part(true), [&] { return part(true); });

  const std::scoped_lock lock(issue_mutex_);
  auto end = sequences_.add(
      operation, {{}, {}, Placement::async_receiving}, stream,
      [this, number = issued_.load(), work = part(false)] { run_in_turn(Ordering::collective, number, work); });
  ++issued_;
  return end;
}

void HostExecutor::run(const Task& task) {
  if (const auto* launch = std::get_if<Launch>(&task)) return run(*launch);
  if (const auto* matmul = std::get_if<Matmul>(&task)) return multiply_on_cpu(*matmul);
  if (const auto* external = std::get_if<ExternalCall>(&task)) return external->enqueue(nullptr);
  if (const auto* copy = std::get_if<Copy>(&task)) {
    copy_on_cpu(*copy);
  } else if (const auto* fill = std::get_if<Fill>(&task)) {
    for (std::size_t i = 0; i < fill->count; ++i) __atomic_store_n(fill->words + i, fill->value, __ATOMIC_RELEASE);
  } else if (const auto& [word, value, bytes] = std::get<Write>(task); bytes == sizeof(value)) {
    __atomic_store_n(static_cast<std::uint64_t*>(word), value, __ATOMIC_RELEASE);
  } else {
    __atomic_store_n(static_cast<std::uint32_t*>(word), static_cast<std::uint32_t>(value), __ATOMIC_RELEASE);
  }
}

void HostExecutor::run(const Launch& launch) {
  if (launch.blocks * lanes_ != 1) return run_on_pool(launch);
  LaneBarrier block;
  for (std::uint32_t piece = launch.first_piece; piece < launch.end_piece; ++piece) {
    host_kernel(launch.kernel)(LaneGroup(0, 1, block), {0, 1, piece, launch.pieces}, launch.args);
  }
}

void HostExecutor::run_on_pool(const Launch& launch) {
  std::unique_lock lock(pools_mutex_);
  if (spare_pools_.empty()) spare_pools_.push_back(std::make_unique<ThreadPool>());
  auto pool = std::move(spare_pools_.back());
  spare_pools_.pop_back();
  lock.unlock();

  std::array<LaneBarrier, max_blocks> barriers;
  for (std::uint32_t piece = launch.first_piece; piece < launch.end_piece; ++piece) {
    pool->run(launch.blocks * lanes_, [&](int index) {
      const int block = index / lanes_;
      const LaneGroup group(index % lanes_, lanes_, barriers.at(static_cast<std::size_t>(block)));
      host_kernel(launch.kernel)(group, {block, launch.blocks, piece, launch.pieces}, launch.args);
    });
  }
  lock.lock();
  spare_pools_.push_back(std::move(pool));
}

void HostExecutor::check_reachable(const char* operation, const char* argument, const void* data, std::size_t /*bytes*/,
                                   StreamRef /*stream*/) const {
  if (is_gpu_memory(data)) {
    throw InvalidArgument(text(operation, ": ", argument, " is GPU memory, and this communicator runs on the CPU"));
  }
}

void HostExecutor::synchronize(StreamRef stream) {
  check_cpu_stream("synchronize", stream);
  if (detail::queue_of(stream) != nullptr) detail::queue_of(stream)->wait_for_queued();
}

std::shared_ptr<const Marker> HostExecutor::mark_all_streams() { return detail::CpuQueue::mark_all(); }

std::shared_ptr<std::byte> HostExecutor::allocate_uninitialized(std::size_t bytes) {
  static constexpr std::align_val_t alignment{256};
  return {static_cast<std::byte*>(::operator new(bytes, alignment)), [](std::byte* data) {
            detail::CpuQueue::free_after_queued_work([data] { ::operator delete(data, alignment); });
          }};
}

std::shared_ptr<std::byte> HostExecutor::allocate_mailbox(std::size_t bytes) { return allocate_private(bytes); }

void HostExecutor::write(void* destination, const void* source, std::size_t bytes) {
  std::memcpy(destination, source, bytes);
}

void HostExecutor::clear(void* destination, std::size_t bytes) { std::memset(destination, 0, bytes); }

}  // namespace peerheap::exec
