#pragma once

#include "nccl/comm.hpp"

namespace peerheap::nccl {

/// A communicator for the hosts that NCCL is making in the background, and whose other ranks may never come. Dropping
/// it aborts that.
class PendingComm {
 public:
  PendingComm(const Id& id, int rank, int size, std::optional<int> gpu);
  PendingComm(PendingComm&&) = default;
  PendingComm(const PendingComm&) = delete;
  PendingComm& operator=(PendingComm&&) = delete;
  PendingComm& operator=(const PendingComm&) = delete;
  ~PendingComm();

  /// Null until it is made.
  [[nodiscard]] std::shared_ptr<Comm> made() const { return state_->ended ? state_->comm : nullptr; }

  /// NCCL gives up after about a minute if the id has been used, or the process that made it is gone.
  [[nodiscard]] bool has_ended() const { return state_->ended; }

 private:
  struct State {
    std::atomic<bool> dropped = false;
    std::atomic<bool> ended = false;
    std::shared_ptr<Comm> comm;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace peerheap::nccl
