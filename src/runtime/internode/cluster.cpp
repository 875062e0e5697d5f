#include "runtime/internode/cluster.hpp"

#include "base/sizes.hpp"
#include "base/text.hpp"

namespace peerheap::runtime {

using bootstrap::Failure;

namespace {

// For each rank: the smallest piece of a collective has three parts of 256 bytes, and two may be under way.
constexpr std::size_t least_scratch = 2 * kib;

/// Connecting a pair later makes the host wait for the peer. A small job avoids that by connecting all pairs at once. A
/// large one connects only those that most collectives use.
std::vector<int> peers_to_connect(const bootstrap::RankMap& rank_map) {
  if (rank_map.size() > rank_limit) return rank_map.partners();
  std::vector<int> all;
  for (int rank = 0; rank < rank_map.size(); ++rank) {
    if (!rank_map.is_local(rank)) all.push_back(rank);
  }
  return all;
}

}  // namespace

std::vector<bootstrap::Part> agree_across(nccl::Comm& hosts, bootstrap::HostGroup& host_group, const char* operation,
                                          const std::function<std::string()>& step) {
  std::optional<Failure> own_failure;
  std::string mine;
  try {
    mine = step();
  } catch (const std::exception&) {
    own_failure = Failure::current();
    mine = own_failure->encode();
  }
  std::vector<std::string> all;
  host_group.fail_on_error([&] {
    all = hosts.all_gather(bootstrap::pack(std::string_view(operation), !own_failure, mine),
                           nccl::WaitPolicy::of(host_group, operation));
  });
  // Each rank shows its own side of a mismatch.
  if (own_failure && own_failure->kind == Failure::Kind::mismatch) own_failure->raise();

  std::vector<bootstrap::Part> parts;
  for (const std::string& said : all) {
    const auto peer = static_cast<int>(parts.size());
    bootstrap::Reader in(said);
    if (const auto theirs = in.get<std::string>(); theirs != operation) {
      throw Mismatch(text("rank ", host_group.name(), " called ", operation, ", and rank ", peer, " called ", theirs),
                     peer, operation);
    }
    if (!in.get<bool>()) Failure::decode(in.get<std::string>()).raise();
    parts.push_back({in.get<std::string>()});
  }
  return parts;
}

Cluster::Cluster(std::shared_ptr<nccl::Comm> hosts, bootstrap::HostGroup& host_group, const char* operation,
                 const Topology& topology, exec::Executor& executor, const kernel::Workspace& workspace)
    : executor_(executor),
      hosts_(std::move(hosts)),
      scratch_bytes_(std::max(topology.options.workspace_bytes, least_scratch * static_cast<unsigned>(hosts_->size()))),
      room_{nullptr, 2 * mib} {
  const std::vector<int> inter_node = peers_to_connect(host_group.rank_map());
  std::vector<std::shared_ptr<nccl::Comm>> comms;
  host_group.fail_on_error([&] {
    using Purpose = nccl::Comm::Purpose;
    for (const auto purpose : {Purpose::network, Purpose::network, Purpose::hosts})
      comms.push_back(hosts_->split(0, hosts_->rank(), purpose, nccl::WaitPolicy::of(host_group, operation)));
  });
  agree_across(*hosts_, host_group, operation, [&] {
    host_group.together(operation, [&] {
      collectives_ = std::make_unique<NetChannel>(comms[0], executor, workspace.comm, workspace.progress);
      messages_ = std::make_unique<NetChannel>(comms[1], executor, workspace.comm, nullptr);
      roll_call_ = std::make_unique<RollCall>(host_group.rank_map(), executor);
      scratch_ = executor.allocate_private(scratch_bytes_);
      room_.memory = executor.allocate_uninitialized(room_.bytes);
    });
    return "";
  });
  for (const auto* channel : {collectives_.get(), messages_.get()}) channel->connect(inter_node, host_group, operation);
  notices_ = std::make_unique<FailureNotices>(comms[2], host_group, operation);
  survivor_ring_ = std::make_unique<SurvivorRing>(*hosts_, host_group, operation);
}

void Cluster::with_message_room(std::size_t bytes, std::optional<std::uint64_t> capture,
                                const std::function<void(std::byte*)>& enqueue) {
  const std::scoped_lock lock(room_mutex_);
  // What is outgrown is freed late or never, so all of that together must stay within a few times what is in use.
  const auto grown_from = [&](std::size_t before) {
    const std::size_t size = std::max(bytes, before + (before / 2));
    return Room{executor_.allocate_private(size), size};
  };
  if (capture) {
    std::vector<Room>& rooms = rooms_of_graphs_[*capture];
    if (rooms.empty() || rooms.back().bytes < bytes)
      rooms.push_back(grown_from(rooms.empty() ? 0 : rooms.back().bytes));
    return enqueue(rooms.back().memory.get());
  }
  if (room_.bytes < bytes) room_ = grown_from(room_.bytes);
  enqueue(room_.memory.get());
}

std::optional<Failure> Cluster::look(int rank, os::Duration timeout) {
  auto failure = collectives_->look(rank, timeout);
  return failure ? failure : messages_->look(rank, timeout);
}

std::optional<Failure> Cluster::verdict(int rank, os::Duration timeout) const {
  auto failure = collectives_->verdict(rank, timeout);
  return failure ? failure : messages_->verdict(rank, timeout);
}

void Cluster::stop() const noexcept {
  collectives_->stop();
  messages_->stop();
  hosts_->stop();
}

std::optional<std::string> Cluster::error() const {
  const auto first = collectives_->error();
  return first ? first : messages_->error();
}

}  // namespace peerheap::runtime
