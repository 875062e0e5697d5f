#pragma once

#include <span>
#include <vector>

#include "bootstrap/host_group.hpp"
#include "exec/executor.hpp"
#include "exec/schedule.hpp"
#include "nccl/comm.hpp"
#include "runtime/call.hpp"
#include "runtime/internode/transfer.hpp"

namespace peerheap::runtime {

/// How much longer than the deadline a rank waits for its own machine, whose ranks may be waiting for another.
inline constexpr std::chrono::milliseconds intra_node_margin{1500};

/// A NCCL communicator that carries data between machines, one inter-node transfer at a time: see
/// runtime/internode/transfer.hpp.
class NetChannel {
 public:
  /// `progress` numbers the errors of a lane for collectives.
  NetChannel(std::shared_ptr<nccl::Comm> comm, exec::Executor& executor, const kernel::Handle& handle,
             const kernel::Progress* progress);

  /// Those of `peers` that NCCL has no connection to yet.
  [[nodiscard]] std::vector<int> unconnected(std::span<const int> peers) const;

  /// Connects those, which must all do the same. It waits for them, and fails the host group if they do not come.
  void connect(std::span<const int> peers, bootstrap::HostGroup& host_group, const char* operation) const;

  /// Adds an inter-node transfer whose call headers are among its transfers. `payload` is put behind each that is sent.
  void cross(exec::Schedule& schedule, exec::StreamSlot stream_slot,
             std::span<const kernel::PeerTransfer> peer_transfers, std::vector<nccl::Transfer> transfers,
             exec::Schedule::Mark after = exec::Schedule::none, std::span<const std::byte> payload = {}) const;

  /// Adds one for a collective, in which this rank swaps call headers with the peers of the transfers.
  void exchange(exec::Schedule& schedule, exec::StreamSlot stream_slot, const Call& call,
                std::span<const nccl::Transfer> transfers, exec::Schedule::Mark after = exec::Schedule::none) const;

  /// The same where all peers get `message`, and `place_for(peer)` takes as much from each. The call headers go in the
  /// bytes just before those, which saves NCCL a second round.
  void swap(exec::Schedule& schedule, exec::StreamSlot stream_slot, const Call& call, std::span<const int> peers,
            std::span<std::byte> message, const std::function<std::byte*(int)>& place_for) const;

  /// For the watchdog's thread: ends an inter-node transfer that is overdue or broken. Gives a failure if no kernel
  /// will report it.
  std::optional<bootstrap::Failure> look(int rank, os::Duration timeout);

  /// Thread-safe, and they make no CUDA call. `verdict` is the failure that `look` holds back for a kernel to report.
  [[nodiscard]] std::optional<bootstrap::Failure> verdict(int rank, os::Duration timeout) const;
  void stop() const noexcept;
  [[nodiscard]] std::optional<std::string> error() const { return comm_->error(); }

  [[nodiscard]] bool is_transferring() const { return kernel::load<kernel::Order::relaxed>(&flag_->steps) % 2 != 0; }

 private:
  struct Headers {
    kernel::CallHeader out;
    kernel::CallHeader in;
  };

  std::shared_ptr<nccl::Comm> comm_;
  std::shared_ptr<kernel::ProgressFlag> flag_;
  std::shared_ptr<std::byte> steps_on_gpu_;
  std::shared_ptr<kernel::SequenceNumbers> sequence_numbers_;  // these two by rank
  std::shared_ptr<Headers> headers_;
  kernel::Handle handle_;
  const kernel::Progress* progress_;

  mutable std::vector<std::atomic<bool>> connected_;  // by rank

  kernel::Word steps_ = 0;
  os::Clock::time_point passed_at_;
  std::optional<os::Clock::time_point> judged_at_;
};

}  // namespace peerheap::runtime
