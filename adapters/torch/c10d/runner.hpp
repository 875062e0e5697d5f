// Where a group's calls run on one kind of device.
#pragma once

#include <ATen/record_function.h>

#include <functional>

#include "gpu.hpp"
#include "work.hpp"

namespace peerheap_torch {

using Job = std::function<void(Transport&)>;

// In releases that have hooks, the flight recorder takes a call without a Work for one that never ended.
#ifdef C10D_BACKEND_HAS_HOOKS
inline constexpr bool every_call_needs_work = true;
#else
inline constexpr bool every_call_needs_work = false;
#endif

/// Collectives run in the order of issue, whether or not they are asynchronous. Any thread may call it.
class Runner {
 public:
  Runner(std::shared_ptr<Transport> moves_by, std::shared_ptr<Gpu> runs_on)
      : transport(std::move(moves_by)), gpu(std::move(runs_on)) {}
  virtual ~Runner() = default;

  /// As with NCCL, a call that is not asynchronous gives no Work, unless that is needed.
  c10::intrusive_ptr<Work> run(const Call& call, Job job) {
    if (call.async || call.type == c10d::OpType::BARRIER || every_call_needs_work) return start(call, std::move(job));
    const auto profiled = at::hasCallbacks() ? c10::make_intrusive<ProfilerEvent>(transport, call) : nullptr;
    drain();
    run_here(job);
    if (profiled) profiled->settle(nullptr);
    return nullptr;
  }

  /// Waits until no call is left that the transport has not been given.
  virtual void drain() {}

  const std::shared_ptr<Transport> transport;
  const std::shared_ptr<Gpu> gpu;  // null on the CPU

 protected:
  /// The caller is about to get the failure, if there is one.
  void run_here(const Job& job) const {
    try {
      const Untracked untracked;
      job(*transport);
    } catch (const std::runtime_error&) {
      note_failure(*transport, std::current_exception(), Heard::now);
      throw;
    }
  }

 private:
  struct ProfilerEvent final : Work {
    using Work::Work;
    bool poll() override { return true; }
    void join() override {}
  };

  virtual c10::intrusive_ptr<Work> start(const Call& call, Job job) = 0;
};

std::shared_ptr<Runner> make_cpu_runner(std::shared_ptr<Transport> transport);
std::shared_ptr<Runner> make_gpu_runner(const std::shared_ptr<Transport>& transport);

/// `drain` for all groups, even those that are gone.
void drain_cpu_runners();

/// Posts a batch after the current stream's work.
c10::intrusive_ptr<Work> post_messages(const Runner& runner, const Call& call, std::span<const Message> messages);

}  // namespace peerheap_torch
