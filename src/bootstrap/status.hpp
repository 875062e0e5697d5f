// What `peerheap status` learns of the ranks on this machine.
//
// While a process has a rank, one thread listens on a Unix socket, in the abstract namespace and for this user only. It
// reads nothing: whoever connects is sent a message for each rank and one for the end.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "bootstrap/mailbox.hpp"

namespace peerheap::bootstrap {

/// Every release must keep its layout, since the command may be of another than the ranks.
struct RankStatus {
  std::uint64_t group = 0;  // the same on all ranks of a communicator on this machine
  int rank = 0;
  int size = 0;
  std::string doing{};  // a line for each wait, or for the failure; empty if there is neither
  std::string calls{};

  void add(const std::string& line) { doing += line + '\n'; }
};

/// Such as "rank 2" or "ranks 2, 5".
std::string rank_list(RankSet ranks, const std::function<int(int)>& name);

/// Its calls come on the listening thread, and must not wait.
class StatusSource {
 public:
  virtual void show(RankStatus& status) = 0;

 protected:
  ~StatusSource() = default;
};

/// Shows a rank for as long as it lives. If the process has no thread or descriptor to spare, it shows nothing.
class StatusEntry {
 public:
  explicit StatusEntry(StatusSource& source);
  StatusEntry(const StatusEntry&) = delete;
  StatusEntry& operator=(const StatusEntry&) = delete;
  ~StatusEntry();

  /// Runs `change` while no source is being called.
  static void unobserved(const std::function<void()>& change);

 private:
  StatusSource& source_;
};

struct ProcessStatus {
  int pid;  // 0 if it is in another PID namespace
  bool answered;
  std::vector<RankStatus> ranks;
};

/// Asks all of this user's processes in this network namespace, and waits for `wait_limit` in all.
std::vector<ProcessStatus> ask_for_status(os::Duration wait_limit);

}  // namespace peerheap::bootstrap
