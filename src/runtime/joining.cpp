#include "runtime/joining.hpp"

#include "base/text.hpp"
#include "bootstrap/census.hpp"
#include "bootstrap/join.hpp"
#include "peerheap/version.hpp"
#include "runtime/context.hpp"

namespace peerheap::runtime {
namespace {

using bootstrap::HostGroup;
using bootstrap::Part;
using bootstrap::RankMap;
using nccl::Comm;

constexpr const char* init_operation = "init";

// NCCL's ranks on other machines wait about a minute for rank 0.
constexpr os::Duration time_to_turn_up = std::chrono::seconds(10);

void check_can_span(const Topology& topology) {
  // Only a stand-in takes host memory, and the real library is slow to load.
  const bool stand_in = (topology.gpu || os::env("PEERHEAP_NCCL_LIBRARY")) && nccl::library().works_on_host_memory;
  if (!topology.gpu && !stand_in)
    throw InvalidArgument(
        "the ranks are on several machines, which NCCL connects, and NCCL cannot serve the CPU. Containers on one "
        "machine count as several, unless PEERHEAP_SOCKET_DIR names a directory that they share");
  if (topology.gpu && stand_in) throw InvalidArgument("the library in PEERHEAP_NCCL_LIBRARY cannot serve a GPU");
}

Comm::Meeting meeting_of(const bootstrap::Job& job, const AllGather& all_gather) {
  if (!all_gather) return {std::nullopt, bootstrap::root_address(job)};
  std::vector<nccl::Id> ids(static_cast<std::size_t>(job.size));
  const nccl::Id mine = job.rank == 0 ? Comm::make_id() : nccl::Id{};
  all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(ids)));
  return {ids.front()};
}

/// Why the ranks cannot meet in NCCL, if they cannot.
std::optional<bootstrap::Failure> obstacle_to_nccl(const bootstrap::Job& job, const Topology& topology) {
  try {
    check_can_span(topology);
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

BootstrapResult join_on_one_machine(std::shared_ptr<bootstrap::Transport> transport, int rank, int size,
                                    const CommunicatorOptions& options) {
  auto host_group = std::make_unique<HostGroup>(std::move(transport), rank, size, resolve_timeout(options.timeout));
  Topology topology = Topology::survey(*host_group, options);
  std::vector<std::string> hosts;
  for (const Part& part : host_group->agree(init_operation, [&] { return Part{host_id_of(options)}; }))
    hosts.push_back(part.bytes);
  RankMap rank_map(hosts, rank);
  if (rank_map.machines() == 1) return {std::move(host_group), std::move(topology)};

  host_group->together(init_operation, [&] { check_can_span(topology); });
  auto everyone = Comm::join(*host_group, init_operation, topology.ordinal(), Comm::Purpose::hosts);
  host_group = host_group->split(rank_map.machine(), rank);
  host_group->belong_to(std::move(rank_map));
  return {std::move(host_group), std::move(topology), std::move(everyone)};
}

namespace {

/// The ranks meet in NCCL, and learn there who shares a machine.
BootstrapResult join_through_nccl(const bootstrap::Job& job, const AllGather& all_gather, Topology topology) {
  const os::Duration timeout = resolve_timeout(topology.options.timeout);
  const nccl::WaitPolicy policy{init_operation, job.rank, timeout};
  check_can_span(topology);
  auto everyone =
      Comm::join(meeting_of(job, all_gather), job.rank, job.size, topology.ordinal(), Comm::Purpose::hosts, policy);

  std::vector<std::string> hosts;
  std::vector<std::string> tokens;
  std::vector<RankProfile> profiles;
  const std::string place = bootstrap::place_of_process(host_id_of(topology.options));
  for (const std::string& said : everyone->all_gather(
           bootstrap::pack(version(), job.global_id, place, os::random_token(), topology.profile().encode()), policy)) {
    bootstrap::Reader in(said);
    if (const auto theirs = in.get<std::string>(); theirs != version()) {
      throw Mismatch(
          text("rank ", job.rank, " runs peerheap ", version(), ", and rank ", hosts.size(), " runs ", theirs),
          static_cast<int>(hosts.size()), init_operation);
    }
    if (const auto theirs = in.get<std::string>(); theirs != job.global_id) {
      throw Mismatch(text("ranks of two jobs have met at one address: rank ", job.rank, " has ", job.global_id,
                          ", and rank ", hosts.size(), " has ", theirs, ". Give each job its own PEERHEAP_ROOT"),
                     static_cast<int>(hosts.size()), init_operation);
    }
    hosts.push_back(in.get<std::string>());
    tokens.push_back(in.get<std::string>());
    profiles.push_back(RankProfile::decode(in.get<std::string>()));
  }
  check_same_options(profiles, job.rank);

  RankMap rank_map(hosts, job.rank);
  for (int machine = 0; machine < rank_map.machines(); ++machine)
    bootstrap::check_fits_one_machine(init_operation, static_cast<int>(rank_map.ranks_on(machine).size()));
  const std::vector<int>& intra_node = rank_map.ranks_on(rank_map.machine());
  const bootstrap::Job part{.id = tokens[static_cast<std::size_t>(intra_node.front())],
                            .rank = rank_map.local_rank_of(job.rank),
                            .size = static_cast<int>(intra_node.size()),
                            .names = intra_node};
  auto host_group =
      std::make_unique<HostGroup>(bootstrap::connect_ranks(part, version(), timeout), part.rank, part.size, timeout);
  const bool spans = rank_map.machines() > 1;
  host_group->belong_to(std::move(rank_map));
  topology.options.gpu = topology.ordinal();
  agree_across(*everyone, *host_group, init_operation, [&] {
    topology = Topology::survey(*host_group, topology.options);
    return "";
  });
  return {std::move(host_group), std::move(topology), spans ? std::move(everyone) : nullptr};
}

}  // namespace

BootstrapResult join_processes(const bootstrap::Job& job, const AllGather& all_gather,
                               const CommunicatorOptions& options, const std::function<void()>& on_joined) {
  using bootstrap::Layout;
  const os::Duration timeout = resolve_timeout(options.timeout);
  const os::Duration short_wait = std::min(time_to_turn_up, timeout / 2);
  const auto all_are_here = [&] {
    return bootstrap::all_ranks_are_here({job.id + host_id_of(options), job.rank, job.size}, short_wait);
  };

  if (job.layout == Layout::one_machine) bootstrap::check_fits_one_machine(init_operation, job.size);
  if (job.size > rank_limit)
    return join_through_nccl(job, all_gather, Topology::choose(options, job.rank, job.local_rank));

  std::optional<bootstrap::Failure> obstacle;
  if (job.layout == Layout::several_machines || (job.layout == Layout::unknown && !all_are_here())) {
    if (os::interrupted())
      throw PeerLost(text("rank ", job.rank, " was interrupted in init"), job.rank, init_operation);
    Topology topology = Topology::choose(options, job.rank, job.local_rank);
    if (!all_gather) obstacle = obstacle_to_nccl(job, topology);
    if (!obstacle) return join_through_nccl(job, all_gather, std::move(topology));
  }

  // What a launcher takes for two machines may be one, as with two of torchrun's agents.
  const bool likely_apart = obstacle && (job.layout == Layout::several_machines || job.local_rank != job.rank);
  std::shared_ptr<bootstrap::Transport> transport;
  try {
    transport = bootstrap::connect_ranks(job, version(), likely_apart ? short_wait : timeout);
  } catch (const Error& error) {
    if (likely_apart && dynamic_cast<const Mismatch*>(&error) == nullptr && !os::interrupted()) obstacle->raise();
    throw;
  }
  on_joined();
  return join_on_one_machine(std::move(transport), job.rank, job.size, options);
}

std::optional<BootstrapResult> split_by_color(detail::Context& parent, HostGroup& host_group, std::optional<int> color,
                                              int key) {
  constexpr const char* splitting = "split";
  std::unique_ptr<HostGroup> child;
  std::shared_ptr<Comm> hosts;
  if (parent.hosts() == nullptr) {
    child = host_group.split(color, key);
    if (!child) return std::nullopt;
    return BootstrapResult{std::move(child), parent.topology(), nullptr};
  }
  try {
    const auto ballots = agree_across(*parent.hosts(), host_group, splitting, [&] {
      child = host_group.split(color, key);
      return HostGroup::ballot(color, key);
    });
    const std::vector<int> members = HostGroup::choose(ballots, color);
    std::vector<int> machines(members.size());
    std::ranges::transform(members, machines.begin(), [&](int rank) { return host_group.rank_map().machine_of(rank); });
    const RankMap rank_map(machines, static_cast<int>(std::ranges::find(members, host_group.name()) - members.begin()));
    const auto group = rank_map.machines() > 1 ? std::optional(members.front()) : std::nullopt;
    host_group.fail_on_error([&] {
      hosts = parent.hosts()->split(group, rank_map.rank(), Comm::Purpose::hosts,
                                    nccl::WaitPolicy::of(host_group, splitting));
    });
    if (child) child->belong_to(rank_map);
  } catch (const std::exception&) {
    if (child) child->fail(bootstrap::Failure::current());  // its other ranks may have got further, and wait there
    throw;
  }
  if (!child) return std::nullopt;
  return BootstrapResult{std::move(child), parent.topology(), std::move(hosts)};
}

std::shared_ptr<Comm> join_other_survivors(detail::Context& parent, const HostGroup& before, HostGroup& survivors,
                                           os::Clock::time_point deadline) {
  const auto [local_ranks, id] =
      parent.cluster()->survivor_ring().agree(survivors, before.ranks_of(survivors), deadline);
  const RankMap& old = before.rank_map();
  std::vector<int> machines;
  int own = 0;
  for (int rank = 0; rank < old.size(); ++rank) {
    if (rank == old.rank()) own = static_cast<int>(machines.size());
    if (bootstrap::contains(local_ranks[static_cast<std::size_t>(old.machine_of(rank))], old.local_rank_of(rank)))
      machines.push_back(old.machine_of(rank));
  }
  RankMap rank_map(machines, own);
  std::shared_ptr<Comm> hosts;
  if (rank_map.machines() == 1) return hosts;
  survivors.fail_on_error([&, meeting = id] {
    hosts = Comm::join({meeting}, own, rank_map.size(), parent.topology().ordinal(), Comm::Purpose::hosts,
                       nccl::WaitPolicy::of(survivors, "shrink"));
  });
  survivors.belong_to(std::move(rank_map));
  return hosts;
}

}  // namespace peerheap::runtime
