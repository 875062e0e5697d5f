#pragma once

#include <span>
#include <vector>

#include "bootstrap/team.hpp"
#include "exec/executor.hpp"
#include "exec/schedule.hpp"
#include "nccl/comm.hpp"
#include "runtime/call.hpp"
#include "runtime/internode/transfer.hpp"

namespace peerheap::ops {

/// How much longer than the deadline a rank waits for its own machine, whose ranks may be waiting for another.
inline constexpr std::chrono::milliseconds extra_patience_within_a_machine{1500};

/// A NCCL communicator that carries data between machines, one crossing at a time: see runtime/internode/transfer.hpp.
class Lane {
 public:
  /// `progress` numbers the errors of a lane for collectives.
  Lane(std::shared_ptr<nccl::Comm> comm, exec::Executor& executor, const protocol::Handle& handle,
       const protocol::Progress* progress);

  /// Adds a crossing whose tickets are among its transfers.
  void cross(exec::Schedule& schedule, exec::Track track, std::span<const protocol::Leg> legs,
             std::vector<nccl::Transfer> transfers, exec::Schedule::Mark after = exec::Schedule::none) const;

  /// Adds one for a collective, in which this rank swaps tickets with `peers`, and with those of the transfers.
  void exchange(exec::Schedule& schedule, exec::Track track, const Call& call,
                std::span<const nccl::Transfer> transfers, bootstrap::RankSet peers = 0,
                exec::Schedule::Mark after = exec::Schedule::none) const;

  /// For the watchdog's thread: ends a crossing that is overdue or broken. Gives a failure if no kernel will report it.
  std::optional<bootstrap::Failure> look(int rank, os::Duration timeout);

  /// Thread-safe, and they make no CUDA call. `verdict` is the failure that `look` holds back for a kernel to report.
  [[nodiscard]] std::optional<bootstrap::Failure> verdict(int rank, os::Duration timeout) const;
  void stop() const noexcept;
  [[nodiscard]] std::optional<std::string> error() const { return comm_->error(); }

  [[nodiscard]] bool is_crossing() const { return protocol::load<protocol::Order::relaxed>(&gate_->passages) % 2 != 0; }

 private:
  struct Private {
    protocol::Stamps stamps;
    protocol::Ticket out[rank_limit];
    protocol::Ticket in[rank_limit];
  };

  std::shared_ptr<nccl::Comm> comm_;
  std::shared_ptr<protocol::Gate> gate_;
  std::shared_ptr<Private> private_;
  protocol::Handle handle_;
  const protocol::Progress* progress_;

  protocol::Word passages_ = 0;
  os::Clock::time_point passed_at_;
  std::optional<os::Clock::time_point> judged_at_;
};

}  // namespace peerheap::ops
