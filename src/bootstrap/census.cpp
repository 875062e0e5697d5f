#include "bootstrap/census.hpp"

#include "bootstrap/join.hpp"

namespace peerheap::bootstrap {
namespace {

bool count_callers(const os::SocketAddress& address, int size, os::Clock::time_point deadline) {
  const auto listener = os::Socket::listen(address);
  if (!listener) throw InvalidArgument("another process is rank 0 of this job already", 0);
  std::vector<os::Socket> callers;
  os::poll_unless_interrupted([&] {
    if (auto caller = listener->accept()) callers.push_back(std::move(*caller));
    return std::ssize(callers) == size - 1 || os::Clock::now() >= deadline;
  });
  if (std::ssize(callers) != size - 1) return false;
  for (const os::Socket& caller : callers) (void)caller.send("all");
  return true;
}

bool ask_rank_0(const os::SocketAddress& address, os::Duration wait_limit) {
  std::optional<os::Socket> socket;
  os::Io answer = os::Io::again;
  auto deadline = os::Clock::now() + wait_limit;
  os::poll_unless_interrupted([&] {
    if (std::string bytes; socket) {
      os::Fd unwanted;
      answer = socket->receive(bytes, unwanted);
    } else {
      socket = os::Socket::connect(address);
      if (socket) deadline = os::Clock::now() + (2 * wait_limit);  // rank 0's comes first, unless it is stopped
    }
    return answer != os::Io::again || os::Clock::now() >= deadline;
  });
  return answer == os::Io::done;
}

}  // namespace

bool all_ranks_are_here(const Job& job, os::Duration wait_limit) {
  const os::SocketAddress address = address_of({job.id + " census"}, 0);
  return job.rank == 0 ? count_callers(address, job.size, os::Clock::now() + wait_limit)
                       : ask_rank_0(address, wait_limit);
}

}  // namespace peerheap::bootstrap
