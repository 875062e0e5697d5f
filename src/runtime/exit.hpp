// What the end of the process does to communicators that are still open, and to failures that nobody has heard of.
#pragma once

#include <span>

#include "base/os/wait.hpp"
#include "bootstrap/failure.hpp"

namespace peerheap::runtime {

/// A communicator's rank, as `exit` sees it.
class OpenRank {
 public:
  /// Waits for its queued operations, or until the thread is interrupted.
  virtual void finish() = 0;

  /// Leaves, and makes its kernels stop waiting.
  virtual void abandon() noexcept = 0;

  /// Whether a request that is not complete may read or write `memory`. One of a failed communicator does neither.
  virtual bool has_request_on(std::span<const std::byte> memory) = 0;

 protected:
  ~OpenRank() = default;
};

/// Until `forget_at_exit`, an exit with status 0 finishes the rank, and any exit then abandons it.
void close_at_exit(OpenRank& rank, bool on_gpu);
void forget_at_exit(OpenRank& rank);

/// Asks all open ranks of the process.
bool any_request_on(std::span<const std::byte> memory);

/// For a language whose own end has finished the ranks that it should.
void skip_finishing_at_exit();

/// For an end of the process that does not go through `exit`.
void abandon_open_ranks();

/// Makes an exit with status 0 print the failure, and end with status 1. A death does not count once a call on any
/// communicator has thrown one, since it fails all that had the rank.
void fail_at_exit(const bootstrap::Failure& failure, bool is_death) noexcept;
void note_thrown_death();
bool has_thrown_a_death();

/// Keeps the process from ending before then.
void delay_exit(os::Clock::time_point until);

}  // namespace peerheap::runtime
