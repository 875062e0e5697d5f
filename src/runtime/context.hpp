#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>

#include "base/sizes.hpp"
#include "bootstrap/host_group.hpp"
#include "exec/executor.hpp"
#include "kernel/workspace.hpp"
#include "memory/heap/heap.hpp"
#include "peerheap/communicator.hpp"
#include "runtime/exit.hpp"
#include "runtime/internode/cluster.hpp"
#include "runtime/joining.hpp"
#include "runtime/message_service.hpp"
#include "runtime/status_reporter.hpp"
#include "runtime/topology.hpp"
#include "runtime/watchdog.hpp"

namespace peerheap::detail {

/// All that stands behind an open Communicator. Destroying it is leaving, and needs `has_ended` to be true.
class Context final : public runtime::OpenRank {
 public:
  /// Collective. Fails on all ranks or none.
  Context(runtime::BootstrapResult init_operation, const char* operation);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  void finish() override;
  void abandon() noexcept override;
  bool has_request_on(std::span<const std::byte> memory) override;

  /// Poll this to end the rank's work: see MessageService::has_finished.
  [[nodiscard]] bool has_ended() noexcept;

  /// Among the ranks of this machine, which are those that kernels know. The rank map has the users' numbers.
  [[nodiscard]] int rank() const { return workspace_.comm.rank; }
  [[nodiscard]] int size() const { return workspace_.comm.size; }
  [[nodiscard]] const bootstrap::RankMap& rank_map() const { return host_group_->rank_map(); }

  /// Null unless the ranks span machines.
  [[nodiscard]] runtime::Cluster* cluster() const { return cluster_.get(); }
  [[nodiscard]] nccl::Comm* hosts() const { return hosts_.get(); }

  /// Null unless the memory is `nccl`.
  [[nodiscard]] nccl::Comm* windows() const { return windows_.get(); }

  [[nodiscard]] memory::Backend& backend() const { return *backend_; }
  [[nodiscard]] const runtime::Topology& topology() const { return topology_; }
  [[nodiscard]] const kernel::Workspace& workspace() const { return workspace_; }
  [[nodiscard]] exec::Executor& executor() const { return *executor_; }
  [[nodiscard]] heap::Heap& heap() const { return *heap_; }
  [[nodiscard]] runtime::Watchdog& watchdog() const { return *watchdog_; }
  [[nodiscard]] runtime::FlightRecorder& flight_recorder() const { return reporter_->flight_recorder; }
  [[nodiscard]] runtime::MessageService& messages() const { return *messages_; }

  [[nodiscard]] kernel::PrivateState* private_state() const {
    return reinterpret_cast<kernel::PrivateState*>(private_state_.get());
  }

  /// Runs something that asks peers' hosts. If it fails the communicator, the handler has been called when this throws.
  template <class Work>
  auto with_peers(Work work) {
    try {
      return work();
    } catch (const Error&) {
      watchdog_->count_as_thrown();
      throw;
    }
  }

  /// For objects that may outlive the communicator. It points here until the communicator is closed or destroyed.
  using ContextRef = std::shared_ptr<Context*>;
  [[nodiscard]] const ContextRef& context_ref() const { return context_ref_; }

  /// Throws InvalidArgument if the communicator is closed, or is a forked parent's.
  static Context& usable(Context* context);

  /// Counts from 1. Call it inside `with_host_group`, on all ranks.
  std::uint64_t number_a_plan() { return ++plans_; }

  /// False in a forked child, where none of this may be used or even destroyed.
  [[nodiscard]] bool belongs_to_this_process() const;

  /// The most blocks for one launch, given a call's own cap or 0.
  [[nodiscard]] int block_cap(int asked) const {
    return std::min(asked != 0 ? asked : topology_.options.max_blocks, topology_.block_budget);
  }

  /// The blocks for a plain copy. One is enough for what it can move in a single round of loads.
  [[nodiscard]] int copy_blocks(std::size_t bytes) const {
    return static_cast<int>(
        std::clamp<std::size_t>(divide_up(bytes, 64 * kib), 1, static_cast<std::size_t>(block_cap(0))));
  }

  /// For a kernel whose peers may be waiting for another machine. Their deadline comes first, since they know for whom.
  [[nodiscard]] kernel::Workspace workspace_with_margin() const {
    kernel::Workspace with_margin = workspace_;
    if (cluster_) with_margin.comm.extra_wait_ns = std::chrono::nanoseconds(runtime::intra_node_margin).count();
    return with_margin;
  }

  [[nodiscard]] os::Duration timeout() const { return host_group_->timeout(); }
  void set_timeout(os::Duration timeout);

  /// Fails the communicator on all ranks, which ends its waits. Nothing happens if it has failed already.
  void abort();

  /// The same, because this one was interrupted.
  void give_up(const char* operation);

  /// The same, because this one could not queue all of a collective.
  void fail(const char* operation, const char* reason);

  /// An owner of what `workspace().comm` points to. A kernel that outlives the communicator finds it failed.
  [[nodiscard]] std::shared_ptr<const void> keep_handle_valid() const;

  /// `with_peers` for a collective of the hosts.
  template <class Work>
  auto with_host_group(Work work) {
    return with_peers([&] {
      const std::scoped_lock lock(host_group_mutex_);
      return work(*host_group_);
    });
  }

  /// HostGroup::agree for the ranks of all machines. Call these two inside `with_host_group`.
  std::vector<bootstrap::Part> agree(const char* operation, const std::function<std::string()>& step);

  /// Runs a collective of each machine's host group. It fails on all machines or none, and all must have one `request`.
  void on_all_machines(const char* operation, const std::string& request, const std::function<void()>& collective);

  /// The collectives of the heap. They throw the communicator's failure, if there is one.
  std::shared_ptr<const Allocation> allocate(const char* operation, std::size_t count, std::size_t element_bytes,
                                             const std::string& request);
  void rendezvous(const void* data, std::size_t bytes);

  /// Stands in for this rank's part in such a collective, for a binding that has refused its arguments. Throws.
  void refuse_on_all_ranks(const char* operation, const InvalidArgument& refusal);

 private:
  /// The control blocks for messages lie in each rank's window, behind the collectives' workspace.
  [[nodiscard]] std::uint32_t control_blocks() const {
    return static_cast<std::uint32_t>(round_up(topology_.options.workspace_bytes, 256));
  }
  [[nodiscard]] std::size_t control_bytes() const { return runtime::MessageService::window_bytes(host_group_->size()); }
  void check_links(const char* operation) const;
  void open_on_machine(const char* operation);
  void start_watchdog();
  void prepare();
  void lay_out_workspace();
  void tidy(os::Duration wait_limit) const;

  std::unique_ptr<bootstrap::HostGroup> host_group_;
  runtime::Topology topology_;
  std::shared_ptr<nccl::Comm> hosts_;
  std::shared_ptr<nccl::Comm> windows_;
  unsigned fork_generation_;
  bool holds_whole_process_ = false;
  ContextRef context_ref_ = std::make_shared<Context*>(this);
  std::uint64_t plans_ = 0;
  std::mutex host_group_mutex_;
  std::unique_ptr<exec::Executor> executor_;
  std::unique_ptr<memory::Backend> backend_;
  std::shared_ptr<std::byte> private_state_;
  std::shared_ptr<std::byte> status_;
  memory::Window window_;
  kernel::Workspace workspace_{};
  std::unique_ptr<heap::Heap> heap_;
  std::unique_ptr<runtime::MessageService> messages_;
  std::unique_ptr<runtime::Cluster> cluster_;
  std::unique_ptr<runtime::StatusReporter> reporter_;
  std::unique_ptr<runtime::Watchdog> watchdog_;
};

}  // namespace peerheap::detail
