#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

namespace peerheap {

/// The base of everything that peerheap throws. Thrown as itself when the system or CUDA refuses a request.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, int rank = -1, const std::string& operation = {},
                 std::uint64_t sequence = 0)
      : std::runtime_error(message),
        rank_(rank),
        operation_(std::make_shared<const std::string>(operation)),
        sequence_(sequence) {}

  /// The rank that died, was late, disagreed or ran out of memory; -1 if the error is about no one rank.
  [[nodiscard]] int rank() const noexcept { return rank_; }

  /// The operation that was under way, such as "all_reduce"; empty if there was none.
  [[nodiscard]] const std::string& operation() const noexcept { return *operation_; }

  /// Which of the communicator's collectives, or of a channel's signals, it was. Counts from 1; 0 if neither.
  [[nodiscard]] std::uint64_t sequence() const noexcept { return sequence_; }

 private:
  int rank_;
  std::shared_ptr<const std::string> operation_;  // shared, so that copying an exception cannot throw
  std::uint64_t sequence_;
};

/// A rank missed the deadline. The communicator has failed; `shrink` gives a new one.
class Timeout : public Error {
 public:
  using Error::Error;
};

/// A rank died, or left while another was waiting for it. The communicator has failed; `shrink` gives a new one.
class PeerLost : public Error {
 public:
  using Error::Error;
};

/// Ranks made different calls at the same step. The message shows both.
class Mismatch : public Error {
 public:
  using Error::Error;
};

/// A call was refused before it wrote or sent anything.
class InvalidArgument : public Error {
 public:
  explicit InvalidArgument(const std::string& message, int rank = -1, const std::string& operation = {},
                           std::uint64_t sequence = 0);
};

/// An allocation did not fit on one rank, and so failed on all. The communicator stays usable.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace peerheap
