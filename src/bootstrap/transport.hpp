// Carries messages between the hosts of one job's ranks. All of a rank's host groups share it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/os/process.hpp"
#include "base/os/socket.hpp"
#include "bootstrap/mailbox.hpp"

namespace peerheap::bootstrap {

/// Thread-safe.
class Transport {
 public:
  explicit Transport(std::uint64_t job) : job_(job) {}
  virtual ~Transport() = default;

  /// The same on all of the job's ranks.
  [[nodiscard]] std::uint64_t job() const { return job_; }

  [[nodiscard]] virtual Mailbox& mailbox() = 0;

  /// Gives up in silence if the peer is gone or takes nothing by the deadline, which whoever awaits an answer finds
  /// out.
  virtual void send(int peer, const Message& message, os::Clock::time_point deadline) = 0;

 private:
  std::uint64_t job_;
};

/// For ranks that are processes. `peers` has a connected socket for every rank but this one.
std::shared_ptr<Transport> make_socket_transport(std::uint64_t job, std::vector<os::Socket> peers);

}  // namespace peerheap::bootstrap

namespace peerheap::detail {

/// For ranks that are threads of one process.
class ThreadHub : public std::enable_shared_from_this<ThreadHub> {
 public:
  explicit ThreadHub(int size) : mailboxes_(static_cast<std::size_t>(size)) {}

  [[nodiscard]] int size() const { return static_cast<int>(mailboxes_.size()); }
  [[nodiscard]] bootstrap::Mailbox& mailbox(int rank) { return mailboxes_.at(static_cast<std::size_t>(rank)); }

  /// Throws InvalidArgument if the rank has joined before.
  std::shared_ptr<bootstrap::Transport> join(int rank);

 private:
  std::vector<bootstrap::Mailbox> mailboxes_;
  std::atomic<bootstrap::RankSet> joined_ = 0;
  std::uint64_t job_ = bootstrap::fingerprint(os::random_token());
};

}  // namespace peerheap::detail
