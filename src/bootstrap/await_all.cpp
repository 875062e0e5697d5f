// Whichever rank comes first listens and keeps count. It answers each later one with `all` or `wait`, and only `wait`
// lets a rank think of giving up. If the one that listens gives up, the others start again.
#include <list>
#include <thread>

#include "base/text.hpp"
#include "bootstrap/census.hpp"
#include "bootstrap/failure.hpp"
#include "bootstrap/join.hpp"
#include "bootstrap/status.hpp"

namespace peerheap::bootstrap {
namespace {

struct Notice {
  enum class Kind : std::uint8_t { here, wait, all, leaving, failed };
  Kind kind;
  int rank;
  int size;
  std::string failure;
};

class Arrival {
 public:
  Arrival(const Job& job, os::Duration timeout, const std::function<bool()>& give_up)
      : job_(job), timeout_(timeout), give_up_(give_up) {}

  bool await_others() {
    const auto deadline = os::Clock::now() + timeout_;
    try {
      while (!is_complete()) {
        if (os::interrupted()) throw PeerLost(text("rank ", job_.rank, " was interrupted in init"), job_.rank, "init");
        if (os::Clock::now() > deadline) throw lateness();
        if (may_give_up_ && give_up_ && give_up_()) {
          tell_all(Notice::Kind::leaving);
          return false;
        }
        std::this_thread::sleep_for(os::Duration(2));
      }
    } catch (const Error& error) {
      tell_all(Notice::Kind::failed, Failure::of(error).encode());
      throw;
    }
    if (listener_) tell_all(Notice::Kind::all);
    return true;
  }

 private:
  struct Peer {
    os::Socket socket;
    int rank = -1;  // until it has spoken
  };

  bool is_complete() {
    if (!listener_ && peers_.empty()) reach_others();
    while (auto caller = listener_ ? listener_->accept() : std::nullopt) peers_.push_back({std::move(*caller)});
    peers_.remove_if([this](Peer& peer) { return !hear(peer); });
    may_give_up_ = may_give_up_ || listener_;
    return complete_;
  }

  void reach_others() {
    const os::SocketAddress address = address_of({job_.id + " arrivals"}, 0);
    if (auto socket = os::Socket::connect(address)) {
      tell(peers_.emplace_back(std::move(*socket)), Notice::Kind::here);
    } else {
      listener_ = os::Socket::listen(address);
    }
  }

  /// Returns false if the peer is gone.
  bool hear(Peer& peer) {
    std::string bytes;
    for (os::Fd unwanted; !complete_;) {
      const os::Io outcome = peer.socket.receive(bytes, unwanted);
      if (outcome == os::Io::again) break;
      if (outcome == os::Io::closed && peer.rank < 0) return false;
      if (outcome == os::Io::closed)
        throw PeerLost(text("rank ", peer.rank, " died while the ranks were joining"), peer.rank, "init");
      Reader in(bytes);
      const Notice notice{in.get<Notice::Kind>(), in.get<int>(), in.get<int>(), in.get<std::string>()};
      switch (notice.kind) {
        case Notice::Kind::here: count(peer, notice); break;
        case Notice::Kind::wait: may_give_up_ = true; break;
        case Notice::Kind::all: complete_ = true; break;
        case Notice::Kind::leaving: present_ &= peer.rank < 0 ? present_ : ~only(peer.rank); return false;
        case Notice::Kind::failed: Failure::decode(notice.failure).raise();
      }
      peer.rank = notice.rank;
    }
    return true;
  }

  void count(const Peer& peer, const Notice& notice) {
    if (notice.size != job_.size) {
      throw Mismatch(
          text("rank ", job_.rank, " was told of ", job_.size, " ranks, and rank ", notice.rank, " of ", notice.size),
          notice.rank, "init");
    }
    if (contains(present_, notice.rank))
      throw Mismatch(text("two callers are rank ", notice.rank), notice.rank, "init");
    present_ |= only(notice.rank);
    complete_ = present_ == first_ranks(job_.size);
    if (!complete_) tell(peer, Notice::Kind::wait);
  }

  [[nodiscard]] Timeout lateness() const {
    const RankSet missing = first_ranks(job_.size) & ~present_;
    if (!listener_) return Timeout(text("not all ", job_.size, " ranks joined within ", seconds(timeout_)), -1, "init");
    return Timeout(text(rank_list(missing, std::identity()), " did not join within ", seconds(timeout_)),
                   std::countr_zero(missing), "init");
  }

  void tell(const Peer& peer, Notice::Kind kind, const std::string& failure = "") const {
    (void)peer.socket.send(pack(kind, job_.rank, job_.size, failure));
  }

  void tell_all(Notice::Kind kind, const std::string& failure = "") const {
    for (const Peer& peer : peers_) tell(peer, kind, failure);
  }

  const Job& job_;
  os::Duration timeout_;
  const std::function<bool()>& give_up_;
  std::optional<os::Socket> listener_;
  std::list<Peer> peers_;  // all that have called, or else the one that listens
  RankSet present_ = only(job_.rank);
  bool may_give_up_ = false;
  bool complete_ = job_.size == 1;
};

}  // namespace

bool await_all_ranks(const Job& job, os::Duration timeout, const std::function<bool()>& give_up) {
  return Arrival(job, timeout, give_up).await_others();
}

}  // namespace peerheap::bootstrap
