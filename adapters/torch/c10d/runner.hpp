// Where a group's calls run on one kind of device.
#pragma once

#include <functional>

#include "gpu.hpp"
#include "work.hpp"

namespace peerheap_torch {

using Job = std::function<void(Transport&)>;

/// Collectives run in the order of issue, whether or not they are asynchronous. Any thread may call it.
class Runner {
 public:
  Runner(std::shared_ptr<Transport> moves_by, std::shared_ptr<Gpu> runs_on)
      : transport(std::move(moves_by)), gpu(std::move(runs_on)) {}
  virtual ~Runner() = default;

  /// As with NCCL, a call on a GPU that is not asynchronous gives no Work.
  virtual c10::intrusive_ptr<Work> run(const Call& call, Job job) = 0;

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
};

std::shared_ptr<Runner> make_cpu_runner(std::shared_ptr<Transport> transport);
std::shared_ptr<Runner> make_gpu_runner(const std::shared_ptr<Transport>& transport);

/// `drain` for all groups, even those that are gone.
void drain_cpu_runners();

/// Posts a batch after the current stream's work.
c10::intrusive_ptr<Work> post_messages(const Runner& runner, const Call& call, std::span<const Message> messages);

}  // namespace peerheap_torch
