#include "runtime/internode/survivor_ring.hpp"

#include <cstring>
#include <deque>

#include "base/text.hpp"
#include "exec/cuda/deferred_free.hpp"
#include "runtime/internode/cluster.hpp"

namespace peerheap::runtime {
namespace {

using bootstrap::RankSet;
using nccl::PendingComm;

/// For NCCL to make a communicator whose ranks are there.
constexpr os::Duration time_to_link = std::chrono::seconds(10);

constexpr const char* shrinking = "shrink";

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

/// Whether `done` came true by then. Throws what the policy does.
template <class Done>
bool wait_until(os::Clock::time_point deadline, const nccl::WaitPolicy& policy, Done done) {
  for (; !done(); std::this_thread::sleep_for(os::Duration(5))) {
    policy.look_around();
    if (os::interrupted()) throw PeerLost(text("rank ", policy.rank, " was interrupted"), policy.rank, shrinking);
    if (os::Clock::now() >= deadline) return false;
  }
  return true;
}

template <class Range>
bool all_have_ended(const Range& pending) {
  return std::ranges::all_of(pending, &PendingComm::has_ended);
}

}  // namespace

SurvivorRing::SurvivorRing(nccl::Comm& hosts, bootstrap::HostGroup& host_group, const char* operation)
    : rank_map_(host_group.rank_map()), gpu_(hosts.gpu()) {
  const auto parts = agree_across(hosts, host_group, operation, [&] {
    unused_ = {nccl::Comm::make_id(), nccl::Comm::make_id()};
    return std::string(bytes_of(Ids{unused_[0], unused_[1]}));
  });
  for (const bootstrap::Part& part : parts) part.bytes.copy(reinterpret_cast<char*>(&ids_.emplace_back()), sizeof(Ids));
}

SurvivorRing::~SurvivorRing() {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
  const auto use_up = [gpu = gpu_, ids = unused_](const std::byte* /*nothing*/) {
    nccl::run_in_background(std::nullopt, [=] {
      for (const nccl::Id& id : ids) {
        const PendingComm pending(id, 0, 1, gpu);
        os::poll_for(std::chrono::seconds(1), [&] { return pending.has_ended(); });  // a peer may have used it
        if (const auto comm = pending.made()) comm->stop();
      }
    });
  };
  // As for the end of any communicator of NCCL's, which frees GPU memory.
  gpu_ ? (void)exec::defer_free_when_dropped(*gpu_, {static_cast<std::byte*>(nullptr), use_up}) : use_up(nullptr);
}

SurvivorRing::Survivors SurvivorRing::agree(bootstrap::HostGroup& host_group, RankSet here,
                                            os::Clock::time_point deadline) {
  is_used_ = true;
  // The machine that calls last has a deadline of its own, which may be as far off again.
  constexpr os::Duration longest_wait = std::chrono::years(1);  // so that no sum of these overflows the clock
  const auto remaining = std::clamp(std::chrono::ceil<os::Duration>(deadline - os::Clock::now()), {}, longest_wait);
  const auto longest_search = (2 * remaining) + ((rank_map_.machines() + 2) * time_to_link);
  nccl::WaitPolicy policy = nccl::WaitPolicy::of(host_group, shrinking);
  policy.timeout = longest_search;

  const os::Duration timeout = host_group.timeout();
  host_group.set_timeout(6 * longest_search);  // the search, the wait for a predecessor, and four exchanges
  const auto parts = host_group.agree(
      shrinking, [&] { return bootstrap::Part{host_group.rank() == 0 ? go_round(here, deadline, policy) : ""}; });
  host_group.set_timeout(timeout);

  bootstrap::Reader in(parts.front().bytes);
  Survivors survivors{std::vector<RankSet>(static_cast<std::size_t>(rank_map_.machines())), {}};
  in.get<std::string>().copy(survivors.id.bytes.data(), survivors.id.bytes.size());
  while (!in.at_end()) {
    const auto machine = in.get<unsigned>();
    survivors.local_ranks.at(machine) = in.get<RankSet>();
  }
  if (survivors.local_ranks[static_cast<std::size_t>(rank_map_.machine())] != here)
    throw PeerLost("shrink: the machines did not agree on who remains", -1, shrinking);
  return survivors;
}

/// Gives the new id, and then each machine's number and survivors.
std::string SurvivorRing::go_round(RankSet here, os::Clock::time_point deadline, const nccl::WaitPolicy& policy) {
  const std::string entry = bootstrap::pack(rank_map_.machine(), here);
  const PendingComm from(own().link, 0, 2, gpu_);
  const Successor to = find_successor(deadline, policy);
  if (!to.link) {
    const PendingComm ticket(own().ticket, 0, 1, gpu_);
    unused_.pop_back();
    wait_until(os::Clock::now() + time_to_link, policy, [&] { return ticket.has_ended(); });
    if (!ticket.made()) throw Timeout("its machine came too late, and the others went on without it");
    if (from.made()) throw Timeout("another machine came just after the deadline");
    return bootstrap::pack(std::string_view()) + entry;
  }
  wait_until(os::Clock::now() + policy.timeout, policy, [&] { return from.has_ended() || to.link->error(); });
  if (!from.made()) throw Timeout("its machine came too late, or the one before it was lost meanwhile");
  unused_.erase(unused_.begin());

  const auto send = [&](const std::string& message) { to.link->all_gather(message, policy); };
  const auto receive = [&] { return from.made()->all_gather("", policy)[1]; };
  if (to.machine > rank_map_.machine()) {
    send(receive() + entry);
    std::string outcome = receive();
    send(outcome);
    return outcome;
  }
  send(entry);  // the last machine starts both rounds
  const std::string entries = receive();
  send(bootstrap::pack(bytes_of(nccl::Comm::make_id())) + entries);
  return receive();
}

SurvivorRing::Successor SurvivorRing::find_successor(os::Clock::time_point deadline,
                                                     const nccl::WaitPolicy& policy) const {
  struct Candidate {
    int machine;
    std::vector<PendingComm> links;  // by local rank
  };
  std::deque<Candidate> candidates;  // all stay open, since one that is only just late may still answer
  Successor found{rank_map_.machine(), nullptr};
  const auto has_found = [&] {
    for (const Candidate& candidate : candidates) {
      for (const PendingComm& link : candidate.links) {
        if (!found.link && link.made()) found = {candidate.machine, link.made()};
      }
    }
    return found.link != nullptr;
  };
  for (int step = 1; step < rank_map_.machines() && !found.link; ++step) {
    Candidate& next = candidates.emplace_back((rank_map_.machine() + step) % rank_map_.machines());
    for (const int rank : rank_map_.ranks_on(next.machine))
      next.links.emplace_back(ids_[static_cast<std::size_t>(rank)].link, 1, 2, gpu_);
    wait_until(std::max(deadline, os::Clock::now() + time_to_link), policy,
               [&] { return has_found() || all_have_ended(next.links); });
    has_found();
  }

  std::vector<PendingComm> tickets;
  for (const Candidate& skipped : candidates) {
    if (skipped.machine == found.machine) break;
    // A link that has failed does not prove that its rank is dead.
    for (const int rank : rank_map_.ranks_on(skipped.machine))
      tickets.emplace_back(ids_[static_cast<std::size_t>(rank)].ticket, 0, 1, gpu_);
  }
  wait_until(os::Clock::now() + time_to_link, policy, [&] { return all_have_ended(tickets); });
  return found;
}

}  // namespace peerheap::runtime
