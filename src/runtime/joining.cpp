#include "runtime/joining.hpp"

#include "base/text.hpp"
#include "bootstrap/census.hpp"
#include "bootstrap/join.hpp"
#include "peerheap/version.hpp"
#include "runtime/context.hpp"

namespace peerheap::ops {
namespace {

using bootstrap::Part;
using bootstrap::Roster;
using bootstrap::Team;
using nccl::Comm;

constexpr const char* gathering = "init";

// NCCL's ranks on other machines wait about a minute for rank 0.
constexpr os::Duration time_to_turn_up = std::chrono::seconds(10);

void check_can_span(const Site& site) {
  // Only a stand-in takes host memory, and the real library is slow to load.
  const bool stand_in = (site.gpu || os::env("PEERHEAP_NCCL_LIBRARY")) && nccl::library().works_on_host_memory;
  if (!site.gpu && !stand_in)
    throw InvalidArgument(
        "the ranks are on several machines, which NCCL connects, and NCCL cannot serve the CPU. Containers on one "
        "machine count as several, unless PEERHEAP_SOCKET_DIR names a directory that they share");
  if (site.gpu && stand_in) throw InvalidArgument("the library in PEERHEAP_NCCL_LIBRARY cannot serve a GPU");
}

Comm::Meeting meeting_of(const bootstrap::Job& job, const AllGather& all_gather) {
  if (!all_gather) return {std::nullopt, bootstrap::root_address(job)};
  std::vector<nccl::Id> ids(static_cast<std::size_t>(job.size));
  const nccl::Id mine = job.rank == 0 ? Comm::make_id() : nccl::Id{};
  all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(ids)));
  return {ids.front()};
}

/// Why the ranks cannot meet in NCCL, if they cannot.
std::optional<bootstrap::Failure> obstacle_to_nccl(const bootstrap::Job& job, const Site& site) {
  try {
    check_can_span(site);
    (void)bootstrap::root_address(job);
    return std::nullopt;
  } catch (const Error& error) {
    return bootstrap::Failure::of(error);
  }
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

namespace {

/// The ranks meet in NCCL, and learn there who shares a machine.
Gathering gather_through_nccl(const bootstrap::Job& job, const AllGather& all_gather, Site site) {
  const os::Duration timeout = resolve_timeout(site.options.timeout);
  const nccl::Patience patience{gathering, job.rank, timeout};
  check_can_span(site);
  auto everyone =
      Comm::join(meeting_of(job, all_gather), job.rank, job.size, site.ordinal(), Comm::Purpose::hosts, patience);

  std::vector<std::string> hosts;
  std::vector<std::string> tokens;
  std::vector<RankProfile> profiles;
  const std::string place = bootstrap::place_of_process(host_id_of(site.options));
  for (const std::string& said : everyone->all_gather(
           bootstrap::pack(version(), job.global_id, place, os::random_token(), site.profile().encode()), patience)) {
    bootstrap::Reader in(said);
    if (const auto theirs = in.get<std::string>(); theirs != version()) {
      throw Mismatch(
          text("rank ", job.rank, " runs peerheap ", version(), ", and rank ", hosts.size(), " runs ", theirs),
          static_cast<int>(hosts.size()), gathering);
    }
    if (const auto theirs = in.get<std::string>(); theirs != job.global_id) {
      throw Mismatch(text("ranks of two jobs have met at one address: rank ", job.rank, " has ", job.global_id,
                          ", and rank ", hosts.size(), " has ", theirs, ". Give each job its own PEERHEAP_ROOT"),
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

}  // namespace

Gathering gather_processes(const bootstrap::Job& job, const AllGather& all_gather, const CommunicatorOptions& options,
                           const std::function<void()>& on_joined) {
  using bootstrap::Layout;
  const os::Duration timeout = resolve_timeout(options.timeout);
  const os::Duration short_wait = std::min(time_to_turn_up, timeout / 2);
  const auto all_are_here = [&] {
    return bootstrap::all_ranks_are_here({job.id + host_id_of(options), job.rank, job.size}, short_wait);
  };

  std::optional<bootstrap::Failure> obstacle;
  if (job.layout == Layout::several_machines || (job.layout == Layout::unknown && !all_are_here())) {
    if (os::interrupted()) throw PeerLost(text("rank ", job.rank, " was interrupted in init"), job.rank, gathering);
    Site site = Site::choose(options, job.rank, job.seat);
    if (!all_gather) obstacle = obstacle_to_nccl(job, site);
    if (!obstacle) return gather_through_nccl(job, all_gather, std::move(site));
  }

  // What a launcher takes for two machines may be one, as with two of torchrun's agents.
  const bool likely_apart = obstacle && (job.layout == Layout::several_machines || job.seat != job.rank);
  std::shared_ptr<bootstrap::Transport> transport;
  try {
    transport = bootstrap::connect_ranks(job, version(), likely_apart ? short_wait : timeout);
  } catch (const Error& error) {
    if (likely_apart && dynamic_cast<const Mismatch*>(&error) == nullptr && !os::interrupted()) obstacle->raise();
    throw;
  }
  on_joined();
  return gather_on_one_machine(std::move(transport), job.rank, job.size, options);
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
