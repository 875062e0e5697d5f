// What stands behind an id of NCCL's: a listener in the process that made it, which serves one communicator.
#pragma once

#include <atomic>
#include <map>
#include <thread>

#include "base/os/socket.hpp"
#include "base/os/wait.hpp"
#include "bootstrap/bytes.hpp"

namespace peerheap::test {

/// Answers all ranks once they have come, and ends. If they disagree or one comes twice, it ends and answers none.
inline void serve_ranks(const os::Socket& listener) {
  std::map<int, os::Socket> ranks;
  for (int size = 0; ranks.empty() || std::ssize(ranks) < size;) {
    std::optional<os::Socket> caller;
    while (!(caller = listener.accept())) std::this_thread::sleep_for(os::Duration(5));
    std::string said;
    os::Fd none;
    os::Io outcome{};
    os::poll_until([&] { return (outcome = caller->receive(said, none)) != os::Io::again; });
    if (outcome == os::Io::closed) continue;
    bootstrap::Reader in(said);
    const auto theirs = in.get<int>();
    if ((size != 0 && theirs != size) || !ranks.emplace(in.get<int>(), std::move(*caller)).second) return;
    size = theirs;
  }
  // A rank that has given up holds up the others.
  for (const auto& [rank, socket] : ranks) {
    std::string said;
    if (os::Fd none; socket.receive(said, none) == os::Io::closed) return;
  }
  for (const auto& [rank, socket] : ranks) (void)socket.send("go");
}

/// False at once if nobody listens. If the listener ends without an answer, it waits until `aborted`.
inline bool check_in(const os::SocketAddress& root, int rank, int size, const std::atomic<bool>& aborted) {
  const auto socket = os::Socket::connect(root);
  if (!socket || socket->send(bootstrap::pack(size, rank)) != os::Io::done) return false;
  std::string answer;
  os::Fd none;
  os::poll_until([&] { return aborted || socket->receive(answer, none) == os::Io::done; });
  return !aborted;
}

}  // namespace peerheap::test
