// How the survivors agree on who they are.
#include "base/text.hpp"
#include "bootstrap/host_group.hpp"

namespace peerheap::bootstrap {
namespace {

/// What a rank says in a round of shrink.
struct Count {
  RankSet ranks;
  bool settled;  // all of them have named this set, so the sender has stopped

  [[nodiscard]] std::string encode() const { return pack(ranks, settled); }

  static Count decode(const Message& message) {
    Reader in(message.body);
    return {in.get<RankSet>(), in.get<bool>()};
  }
};

}  // namespace

std::unique_ptr<HostGroup> HostGroup::shrink(os::Duration timeout) {
  if (left_) {
    throw InvalidArgument(
        text("shrink: rank ", name(),
             " has left this communicator, as one does that is too late for shrink or is interrupted in it"),
        name(), "shrink");
  }
  // These rounds are numbered apart, since after a failure the ranks may differ in how many others they have had.
  const std::uint64_t first_round = (std::uint64_t{1} << 63) | (++shrinks_ << 16);
  try {
    auto child =
        form_child(first_round, [&] { return count_survivors(first_round, timeout); }, Failure::Kind::peer_lost);
    const PeerStatus now = peer_status();
    const RankSet dropped = first_ranks(size()) & ~now.left & ~now.dead & ~ranks_of(*child);
    if (dropped != 0 && !now.failure) {
      fail({Failure::Kind::peer_lost,
            text("rank ", name(), " called shrink, and went on without ",
                 rank_list(dropped, [this](int rank) { return name(rank); }), " after waiting ", seconds(timeout)),
            name(), "shrink"});
    }
    return child;
  } catch (const std::exception&) {
    // The others must not wait for this rank's next round. Its second try would not meet their first, and each side
    // would go on alone.
    leave();
    transport_->mailbox().deliver(
        member(rank_),
        {.kind = Message::Kind::failure, .host_group = address_->id(), .body = Failure::current().encode()});
    throw;
  }
}

RankSet HostGroup::ranks_of(const HostGroup& child) const {
  RankSet ranks = 0;
  for (int rank = 0; rank < size(); ++rank)
    ranks |= std::ranges::count(child.members_, member(rank)) != 0 ? only(rank) : 0;
  return ranks;
}

// Each round, a rank tells those that it still counts whom it counts, and drops whoever is silent or was dropped by
// another. It stops when all that it counts have named the same set, so every member of the result has chosen it.
std::vector<int> HostGroup::count_survivors(std::uint64_t first_round, os::Duration timeout) {
  RankSet counted = first_ranks(size());
  const auto too_late = [&](int peer) {
    return Timeout(text("rank ", name(), " came too late for shrink, and rank ", name(peer), " went on without it"),
                   name(), "shrink");
  };
  std::uint64_t number = first_round;
  const auto tell = [&](RankSet listeners, Count count) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank_ || !contains(listeners, peer)) continue;
      transport_->send(member(peer), {.host_group = address_->id(), .round = number + 1, .body = count.encode()},
                       os::Clock::now());
    }
  };

  for (;; ++number) {
    // A rank that began just before this one's deadline may itself wait a whole timeout for a silent one.
    const os::Duration wait_limit = number == first_round ? timeout : 2 * timeout;
    const Round round =
        exchange("shrink", {.host_group = address_->id(), .round = number, .body = Count{counted, false}.encode()},
                 counted, wait_limit, [](const Round& so_far) {
                   return (so_far.missing & ~(so_far.peer_status.dead | so_far.peer_status.left)) == 0;
                 });
    if (round.missing != 0 && os::interrupted()) interruption("shrink").raise();
    RankSet next = counted & ~round.missing;
    RankSet settled = 0;
    bool unanimous = round.missing == 0 && number != first_round;
    for (int peer = 0; peer < size(); ++peer) {
      if (!contains(counted & ~round.missing, peer)) continue;
      const Count theirs = Count::decode(round.messages[static_cast<std::size_t>(peer)]);
      if (!contains(theirs.ranks, rank_)) throw too_late(peer);
      if (theirs.settled) settled = theirs.ranks;
      unanimous = unanimous && theirs.ranks == counted;
      next &= theirs.ranks;
    }
    if (unanimous || settled != 0) {
      if (settled != 0) counted = settled;
      break;
    }
    // Whoever is dropped is told, or it would take the silence for the others' deaths and go on alone.
    tell(counted & ~next, {next, false});
    counted = next;
  }

  // The last round may have been long ago for the others, if this rank stood still in it.
  transport_->mailbox().wait(address_->id(), os::Clock::now(), [&](const Inbox& inbox) {
    for (int peer = 0; peer < size(); ++peer) {
      const auto notice = inbox.data.find({number + 1, member(peer)});
      if (notice != inbox.data.end() && !contains(Count::decode(notice->second).ranks, rank_)) throw too_late(peer);
    }
    return true;
  });
  tell(counted, {counted, true});  // for a rank that missed the last word of one that then died

  std::vector<int> ranks;
  for (int peer = 0; peer < size(); ++peer) {
    if (contains(counted, peer)) ranks.push_back(peer);
  }
  return ranks;
}

}  // namespace peerheap::bootstrap
