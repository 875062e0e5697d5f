#include "ops/cluster/gathering.hpp"

#include "bootstrap/join.hpp"
#include "ops/context.hpp"
#include "os/text.hpp"
#include "peerheap/version.hpp"

namespace peerheap::ops {
namespace {

using bootstrap::Part;
using bootstrap::Roster;
using bootstrap::Team;
using nccl::Comm;

constexpr const char* gathering = "init";

void check_can_span(const Site& site) {
  // Only a stand-in takes host memory, and the real library is slow to load.
  const bool stand_in = (site.gpu || os::env("PEERHEAP_NCCL_LIBRARY")) && nccl::library().works_on_host_memory;
  if (!site.gpu && !stand_in)
    throw InvalidArgument("the ranks are on several machines, which NCCL connects, and NCCL cannot serve the CPU");
  if (site.gpu && stand_in) throw InvalidArgument("the library in PEERHEAP_NCCL_LIBRARY cannot serve a GPU");
}

Comm::Meeting meeting_of(const bootstrap::Job& job, const AllGather& all_gather) {
  if (!all_gather) return {std::nullopt, bootstrap::root_address()};
  std::vector<nccl::Id> ids(static_cast<std::size_t>(job.size));
  const nccl::Id mine = job.rank == 0 ? Comm::make_id() : nccl::Id{};
  all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(ids)));
  return {ids.front()};
}

/// Containers on one machine cannot reach each other's sockets, unless they are given a directory for them.
std::string place_of(const CommunicatorOptions& options) {
  return bootstrap::pack(os::machine_token(), os::env("PEERHEAP_SOCKET_DIR") ? "" : os::host_name(),
                         host_id_of(options));
}

}  // namespace

std::string host_id_of(const CommunicatorOptions& options) {
  return options.host_id ? *options.host_id : os::env("PEERHEAP_HOST_ID").value_or("");
}

Gathering gather_on_one_machine(std::shared_ptr<bootstrap::Transport> transport, int rank, int size,
                                const CommunicatorOptions& options) {
  auto team = std::make_unique<Team>(std::move(transport), rank, size, resolve_timeout(options.timeout));
  Site site = Site::survey(*team, options);
  std::vector<std::string> hosts;
  for (const Part& part : team->agree(gathering, [&] { return Part{host_id_of(options)}; }))
    hosts.push_back(part.bytes);
  Roster roster(hosts, rank);
  if (roster.machines() == 1) return {std::move(team), std::move(site)};

  team->together(gathering, [&] { check_can_span(site); });
  auto everyone = Comm::join(*team, gathering, site.ordinal(), Comm::Purpose::hosts);
  team = team->split(roster.machine(), rank);
  team->belong_to(std::move(roster));
  return {std::move(team), std::move(site), std::move(everyone)};
}

Gathering gather_through_nccl(const bootstrap::Job& job, const AllGather& all_gather,
                              const CommunicatorOptions& options) {
  const os::Duration timeout = resolve_timeout(options.timeout);
  const nccl::Patience patience{gathering, job.rank, timeout};
  Site site = Site::choose(options, job.rank, job.seat);
  check_can_span(site);
  auto everyone =
      Comm::join(meeting_of(job, all_gather), job.rank, job.size, site.ordinal(), Comm::Purpose::hosts, patience);

  std::vector<std::string> hosts;
  std::vector<std::string> tokens;
  std::vector<RankProfile> profiles;
  for (const std::string& said : everyone->all_gather(
           bootstrap::pack(version(), place_of(options), os::random_token(), site.profile().encode()), patience)) {
    bootstrap::Reader in(said);
    if (const auto theirs = in.get<std::string>(); theirs != version()) {
      throw Mismatch(
          text("rank ", job.rank, " runs peerheap ", version(), ", and rank ", hosts.size(), " runs ", theirs),
          static_cast<int>(hosts.size()), gathering);
    }
    hosts.push_back(in.get<std::string>());
    tokens.push_back(in.get<std::string>());
    profiles.push_back(RankProfile::decode(in.get<std::string>()));
  }
  check_same_options(profiles, job.rank);

  Roster roster(hosts, job.rank);
  const std::vector<int>& near = roster.ranks_on(roster.machine());
  const bootstrap::Job part{.id = tokens[static_cast<std::size_t>(near.front())],
                            .rank = roster.seat_of(job.rank),
                            .size = static_cast<int>(near.size()),
                            .names = near};
  auto team = std::make_unique<Team>(bootstrap::connect_ranks(part, version(), timeout), part.rank, part.size, timeout);
  const bool spans = roster.machines() > 1;
  team->belong_to(std::move(roster));
  site.options.gpu = site.ordinal();
  agree_across(*everyone, *team, gathering, [&] {
    site = Site::survey(*team, site.options);
    return "";
  });
  return {std::move(team), std::move(site), spans ? std::move(everyone) : nullptr};
}

std::optional<Gathering> gather_by_colour(detail::Context& parent, Team& team, std::optional<int> color, int key) {
  constexpr const char* splitting = "split";
  std::unique_ptr<Team> child;
  std::shared_ptr<Comm> hosts;
  if (parent.hosts() == nullptr) {
    child = team.split(color, key);
    if (!child) return std::nullopt;
    return Gathering{std::move(child), parent.site(), nullptr};
  }
  try {
    const auto ballots = agree_across(*parent.hosts(), team, splitting, [&] {
      child = team.split(color, key);
      return Team::ballot(color, key);
    });
    const std::vector<int> members = Team::choose(ballots, color);
    std::vector<int> machines(members.size());
    std::ranges::transform(members, machines.begin(), [&](int rank) { return team.roster().machine_of(rank); });
    const Roster roster(machines, static_cast<int>(std::ranges::find(members, team.name()) - members.begin()));
    const auto group = roster.machines() > 1 ? std::optional(members.front()) : std::nullopt;
    team.fail_on_error([&] {
      hosts = parent.hosts()->split(group, roster.rank(), Comm::Purpose::hosts, nccl::Patience::of(team, splitting));
    });
    if (child) child->belong_to(roster);
  } catch (const std::exception&) {
    if (child) child->fail(bootstrap::Failure::current());  // its other ranks may have got further, and wait there
    throw;
  }
  if (!child) return std::nullopt;
  return Gathering{std::move(child), parent.site(), std::move(hosts)};
}

}  // namespace peerheap::ops
