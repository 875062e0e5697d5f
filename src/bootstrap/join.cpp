// Each rank listens, and connects to the ranks below it. The caller speaks first, and is answered only if it names the
// right job. Nobody listens once all have joined.
#include "bootstrap/join.hpp"

#include <poll.h>

#include <algorithm>
#include <bit>
#include <list>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "bootstrap/failure.hpp"
#include "bootstrap/launchers.hpp"
#include "bootstrap/mailbox.hpp"
#include "bootstrap/status.hpp"

namespace peerheap::bootstrap {
namespace {

using namespace std::chrono_literals;

/// Every release must keep this layout, so that ranks of different versions can tell each other so.
struct Hello {
  static constexpr std::string_view magic = "peerheap hello";
  std::string job;
  std::string version;
  int rank;
  int size;

  [[nodiscard]] std::string encode() const { return pack(magic, job, version, rank, size); }

  static std::optional<Hello> decode(std::string_view bytes) {
    try {
      Reader in(bytes);
      if (in.get<std::string>() != magic) return std::nullopt;
      return Hello{in.get<std::string>(), in.get<std::string>(), in.get<int>(), in.get<int>()};
    } catch (const Error&) {
      return std::nullopt;
    }
  }
};

class Joiner final : StatusSource {
 public:
  Joiner(const Job& job, const std::string& version, os::Duration timeout)
      : job_(job),
        hello_{job.id, version, job.rank, job.size},
        timeout_(timeout),
        deadline_(os::Clock::now() + timeout),
        missing_(first_ranks(job.size) & ~only(job.rank)),
        peers_(static_cast<std::size_t>(job.size)) {}

  std::vector<os::Socket> run() {
    const auto listener = os::Socket::listen(address_of(job_, job_.rank));
    if (!listener)
      throw InvalidArgument(text("another process is rank ", job_.rank, " of this job already"), job_.rank);
    const StatusEntry entry(*this);
    while (missing_ != 0 && os::Clock::now() < deadline_) {
      if (os::interrupted()) {
        fail({Failure::Kind::peer_lost, text("rank ", job_.name(job_.rank), " was interrupted in init"),
              job_.name(job_.rank), "init"});
      }
      call_lower_ranks();
      look_for_ended_ranks();
      sleep_until_news(*listener);
      if (auto socket = listener->accept()) greeting_.push_back({std::move(*socket), stranger});
      greeting_.remove_if([this](Greeting& greeting) { return hear(greeting); });
      // The one that has been silent longest. If it is a rank, it calls again.
      if (greeting_.size() > std::size_t{4} * rank_limit)
        greeting_.erase(std::ranges::find(greeting_, stranger, &Greeting::called));
    }
    if (disagreement_) fail(*disagreement_);
    if (const int peer = std::countr_zero(ended_); (ended_ & missing_) != 0)
      fail({Failure::Kind::peer_lost, text("rank ", peer, " ended before it joined the others in init"), peer, "init"});
    if (missing_ != 0) fail(lost_ != 0 ? why_lost() : why_late());
    return std::move(peers_);
  }

 private:
  static constexpr int stranger = -1;
  struct Greeting {
    os::Socket socket;
    int called;  // the rank that this one connected to, or `stranger` for a connection that came in
  };

  void call_lower_ranks() {
    for (int peer = 0; peer < job_.rank; ++peer) {
      if (!contains(missing_, peer) || std::ranges::count(greeting_, peer, &Greeting::called) != 0) continue;
      auto socket = os::Socket::connect(address_of(job_, peer));
      if (socket && socket->send(hello_.encode()) == os::Io::done) greeting_.push_back({std::move(*socket), peer});
    }
  }

  void look_for_ended_ranks() {
    if (job_.launcher != launchers.front().name || os::Clock::now() < next_look_) return;
    next_look_ = os::Clock::now() + 100ms;
    for (int peer = 0; peer < job_.size && ended_ == 0; ++peer) {
      if (!contains(missing_, peer) || !os::Socket::connect(address_of_end(os::env("PEERHEAP_JOB").value_or(""), peer)))
        continue;
      ended_ = only(peer);
      hurry();
    }
  }

  void sleep_until_news(const os::Socket& listener) {
    std::vector<pollfd> watched;
    watched.reserve(peers_.size() + 1 + greeting_.size());
    for (int peer = 0; peer < job_.size; ++peer)
      watched.push_back({contains(lost_, peer) ? -1 : socket(peer).fd(), 0, 0});
    watched.push_back({listener.fd(), POLLIN, 0});
    for (const Greeting& greeting : greeting_) watched.push_back({greeting.socket.fd(), POLLIN, 0});
    ::poll(watched.data(), watched.size(), 5);
    for (int peer = 0; peer < job_.size; ++peer) {
      if ((watched[static_cast<std::size_t>(peer)].revents & POLLHUP) == 0) continue;
      lost_ |= only(peer);
      hurry();
    }
  }

  /// Returns true once the connection is settled, one way or the other.
  bool hear(Greeting& greeting) {
    std::string bytes;
    os::Fd unwanted;
    const os::Io outcome = greeting.socket.receive(bytes, unwanted);
    if (outcome != os::Io::done) return outcome == os::Io::closed;
    const auto theirs = Hello::decode(bytes);
    if (!theirs || theirs->job != job_.id) return true;
    if (greeting.called == stranger && greeting.socket.send(hello_.encode()) != os::Io::done) return true;

    if (theirs->version != hello_.version) {
      disagree(*theirs, text("runs peerheap ", hello_.version), text("runs ", theirs->version));
    } else if (theirs->size != job_.size) {
      disagree(*theirs, text("was told of ", job_.size, " ranks"), text("of ", theirs->size));
      hurry();
    }
    if (theirs->rank >= 0 && theirs->rank < job_.size && contains(missing_, theirs->rank)) {
      missing_ &= ~only(theirs->rank);
      socket(theirs->rank) = std::move(greeting.socket);
    }
    return true;
  }

  void disagree(const Hello& theirs, const std::string& we, const std::string& they) {
    disagreement_ = {Failure::Kind::mismatch, text("rank ", job_.rank, ' ', we, ", and rank ", theirs.rank, ' ', they),
                     theirs.rank, "init"};
  }

  /// The job is lost. Ranks that are on their way still get a moment to hear why.
  void hurry() { deadline_ = std::min(deadline_, os::Clock::now() + 500ms); }

  [[nodiscard]] std::string absent() const {
    return rank_list(missing_, [this](int peer) { return job_.name(peer); });
  }

  void show(RankStatus& status) override {
    const int size = job_.names.empty() ? job_.size : job_.names.back() + 1;
    status = {fingerprint(job_.id), job_.name(job_.rank), size, text("waits for ", absent(), " to join, in init\n")};
  }

  [[nodiscard]] Failure why_late() const {
    return {
        Failure::Kind::timeout,
        text(absent(), " did not join within ", seconds(timeout_),
             job_.launcher.empty() ? "" : text(", of the ", job_.size, " ranks from ", job_.launcher),
             ". If they are only slow, raise the timeout. Ranks that different processes start need one name in "
             "PEERHEAP_JOB. The ranks of a machine must run as one user; in separate network namespaces, they need a "
             "shared directory in PEERHEAP_SOCKET_DIR"),
        job_.name(std::countr_zero(missing_.load())), "init"};
  }

  Failure why_lost() {
    const int peer = std::countr_zero(lost_);
    std::string bytes;
    for (os::Fd unwanted; socket(peer).receive(bytes, unwanted) == os::Io::done;) {
      const Message message = Message::decode(bytes);
      if (message.kind == Message::Kind::failure) return Failure::decode(message.body);
    }
    return {Failure::Kind::peer_lost, text("rank ", job_.name(peer), " died while the ranks were joining"),
            job_.name(peer), "init"};
  }

  [[noreturn]] void fail(const Failure& failure) const {
    const Message last_words{.kind = Message::Kind::failure, .body = failure.encode()};
    for (const os::Socket& peer : peers_) {
      if (peer) (void)peer.send(last_words.encode());
    }
    failure.raise();
  }

  os::Socket& socket(int peer) { return peers_[static_cast<std::size_t>(peer)]; }

  const Job& job_;
  Hello hello_;
  os::Duration timeout_;
  os::Clock::time_point deadline_;
  std::atomic<RankSet> missing_;
  RankSet lost_ = 0;
  RankSet ended_ = 0;
  os::Clock::time_point next_look_;
  std::vector<os::Socket> peers_;
  std::list<Greeting> greeting_;
  std::optional<Failure> disagreement_;
};

}  // namespace

os::SocketAddress address_of(const Job& job, int rank) {
  return {job.socket_directory, text("peerheap-", ::geteuid(), '-', fingerprint(job.id), '-', rank)};
}

os::SocketAddress address_of_end(const std::string& launch, int rank) { return address_of({launch + " ended"}, rank); }

std::vector<os::Socket> join(const Job& job, const std::string& version, os::Duration timeout) {
  return Joiner(job, version, timeout).run();
}

std::shared_ptr<Transport> connect_ranks(const Job& job, const std::string& version, os::Duration timeout) {
  return job.size == 1 ? std::make_shared<detail::ThreadHub>(1)->join(0)
                       : make_socket_transport(fingerprint(job.id), join(job, version, timeout));
}

}  // namespace peerheap::bootstrap
