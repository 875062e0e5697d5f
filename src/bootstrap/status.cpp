#include "bootstrap/status.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <bit>
#include <list>

#include "base/os/process.hpp"
#include "base/os/socket.hpp"
#include "base/text.hpp"

namespace peerheap::bootstrap {
namespace {

std::string status_prefix() { return text("peerheap-", ::geteuid(), "-status-"); }

/// The process's last listener may not have closed yet.
std::string fresh_status_name() {
  static std::atomic<unsigned> listeners = 0;
  return text(status_prefix(), os::process_token(), '-', ++listeners);
}

/// Calls `serve` for each connection.
class Listener {
 public:
  explicit Listener(void (*serve)(const os::Socket&))
      : socket_(os::Socket::listen({"", fresh_status_name()}).value_or(os::Socket())), stop_(eventfd(0, EFD_CLOEXEC)) {
    if (!socket_ || !stop_) os::throw_system_error("cannot listen for `peerheap status`");
    thread_ = os::start_thread("peerheap-status", [this, serve] { listen(serve); });
  }

  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  ~Listener() {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }

 private:
  void listen(void (*serve)(const os::Socket&)) const {
    std::array<pollfd, 2> watched{{{stop_.get(), POLLIN, 0}, {socket_.fd(), POLLIN, 0}}};
    while (::poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0) {
      try {
        if (const auto asker = socket_.accept()) serve(*asker);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the asker says that there was no answer
      }
      ::poll(watched.data(), 1, 10);  // however often it is asked, it leaves the job its processor
    }
  }

  os::Socket socket_;
  os::Fd stop_;
  std::thread thread_;
};

constexpr std::string_view end_of_status = "end";

struct Entries {
  std::mutex mutex;
  std::list<StatusSource*> sources;
  std::unique_ptr<Listener> listener;

  static void tell(const os::Socket& asker) {
    auto& entries = os::per_process<Entries>();
    const std::scoped_lock lock(entries.mutex);
    for (StatusSource* source : entries.sources) {
      RankStatus it;
      source->show(it);
      (void)asker.send(pack(it.group, it.rank, it.size, it.doing, it.calls));
    }
    (void)asker.send(end_of_status);
  }
};

/// Returns true once the process has said all that it will.
bool hear_status(const os::Socket& socket, ProcessStatus& process) {
  std::string bytes;
  os::Io outcome = os::Io::done;
  for (os::Fd unwanted; (outcome = socket.receive(bytes, unwanted)) == os::Io::done;) {
    if (bytes == end_of_status) return process.answered = true;
    Reader in(bytes);
    process.ranks.push_back(
        {in.get<std::uint64_t>(), in.get<int>(), in.get<int>(), in.get<std::string>(), in.get<std::string>()});
  }
  return outcome == os::Io::closed;
}

}  // namespace

std::string rank_list(RankSet ranks, const std::function<int(int)>& name) {
  std::string list = std::has_single_bit(ranks) ? "rank " : "ranks ";
  for (; ranks != 0; ranks &= ranks - 1)
    list += text(name(std::countr_zero(ranks)), std::has_single_bit(ranks) ? "" : ", ");
  return list;
}

StatusEntry::StatusEntry(StatusSource& source) : source_(source) {
  auto& entries = os::per_process<Entries>();
  const std::scoped_lock lock(entries.mutex);
  entries.sources.push_back(&source_);
  try {
    if (!entries.listener) entries.listener = std::make_unique<Listener>(&Entries::tell);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job can do without it
  }
}

StatusEntry::~StatusEntry() {
  auto& entries = os::per_process<Entries>();
  std::unique_ptr<Listener> idle;  // its thread may be waiting for the lock
  const std::scoped_lock lock(entries.mutex);
  entries.sources.remove(&source_);
  if (entries.sources.empty()) idle = std::move(entries.listener);
}

void StatusEntry::unobserved(const std::function<void()>& change) {
  const std::scoped_lock lock(os::per_process<Entries>().mutex);
  change();
}

std::vector<ProcessStatus> ask_for_status(os::Duration wait_limit) {
  std::vector<os::Socket> sockets;
  for (const std::string& name : os::Socket::abstract_names(status_prefix())) {
    if (auto socket = os::Socket::connect({"", name})) sockets.push_back(std::move(*socket));
  }
  const auto deadline = os::Clock::now() + wait_limit;
  std::vector<ProcessStatus> processes;
  for (const os::Socket& socket : sockets) {
    ProcessStatus process{socket.peer_process(), false, {}};
    try {
      os::poll_for(std::chrono::ceil<os::Duration>(deadline - os::Clock::now()),
                   [&] { return hear_status(socket, process); });
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): garbage is no answer
    }
    processes.push_back(std::move(process));
  }
  return processes;
}

}  // namespace peerheap::bootstrap
