// The calls that make communicators.
#include <set>
#include <span>

#include "entry.hpp"
#include "joining.hpp"

namespace peerheap_nccl {
namespace {

void check_rank(int rank, int size) {
  if (size < 1 || rank < 0 || rank >= size) refuse("rank ", rank, " is out of range for ", size, " ranks");
}

/// `work` sets the new communicator up. If the call fails at once, the program is left with no handle to free.
Result make_comm(Handle* result, Comm* parent, int gpu, const Config* config, std::function<void(Comm&)> work) {
  need(result, "the place for the new communicator") = nullptr;
  const auto comm =
      Comm::make(gpu, (parent != nullptr && config == nullptr ? parent->settings : Settings{}).with(config));
  *result = comm->handle;
  const auto job = [comm, work = std::move(work)] { work(*comm); };
  try {
    return submit_set_up(parent != nullptr ? SetUp{parent->shared_from_this(), job, comm} : SetUp{comm, job});
  } catch (...) {
    comm->forget();
    *result = nullptr;
    throw;
  }
}

Result init_rank(Handle* result, int size, int rank, const std::vector<UniqueId>& ids, const Config* config) {
  check_rank(rank, size);
  (void)Settings{}.with(config);  // before its size is trusted
  return make_comm(result, nullptr, current_gpu(), config,
                   [=, kept = KeptConfig(config)](Comm& comm) { join(comm, ids, rank, size, kept); });
}

Result init_all(Handle* results, int size, const int* gpus) {
  if (is_told_to_pass_on()) {
    open_real_groups();
    return call_real("ncclCommInitAll", results, size, gpus);
  }
  check_rank(0, size);
  const bool on_cpu = current_gpu() < 0;
  const std::uint64_t name = random_name();
  start_group();
  (void)grouped([&] {
    for (int rank = 0; rank < size; ++rank) {
      const int gpu = gpus != nullptr ? gpus[rank] : rank;
      if (gpu < 0) refuse("devlist has ", gpu, ", which is no GPU");
      make_comm(&need(results, "comm") + rank, nullptr, on_cpu ? -1 : gpu, nullptr,
                [=](Comm& comm) { join_on_this_machine(comm, name, rank, size); });
    }
  });
  return end_group();
}

/// Without a `child` this rank only takes part.
void split(const Comm& parent, Comm* child, std::uint64_t name, int color, int key) {
  // A revoked communicator has failed, and only the survivors of a failure can split.
  peerheap_comm* survivors = nullptr;
  if (parent.revoked) check(peerheap_comm_shrink(parent.core(), 0, &survivors));
  const std::unique_ptr<peerheap_comm, decltype(&peerheap_comm_destroy)> owner(survivors, &peerheap_comm_destroy);
  peerheap_comm* made = nullptr;
  check(peerheap_comm_split(survivors != nullptr ? survivors : parent.core(), color, key, &made));
  if (child != nullptr) child->serve_with(made, name, "it is split from a communicator that does");
}

Result split(Comm& parent, int color, int key, Handle* result, const Config* config) {
  parent.check_ready();
  need(result, "newcomm") = nullptr;
  if (color < 0 && color != no_color) refuse("color is ", color, ", and must be NCCL_SPLIT_NOCOLOR or not negative");
  const std::uint64_t name = derived_name(parent.name(), text("split ", parent.splits++, ' ', color));
  const auto work = [=, &parent](Comm* child) { split(parent, child, name, color, key); };
  if (color == no_color) return submit_set_up({parent.shared_from_this(), [=] { work(nullptr); }});
  return make_comm(result, &parent, parent.gpu, config, [=](Comm& child) { work(&child); });
}

/// The survivors meet anew, so it does not matter whether the others are dead, stopped or running.
Result shrink(Comm& parent, std::span<const int> excluded, Handle* result, const Config* config, int flags) {
  peerheap_comm* core = parent.core();
  parent.check_ready();
  const std::set<int> gone(excluded.begin(), excluded.end());
  std::string how = "without";
  for (const int rank : gone) {
    check_rank(rank, parent.size());
    how += text(' ', rank);
  }
  if (gone.contains(parent.rank())) refuse("rank ", parent.rank(), " is excluded, and must not call ncclCommShrink");
  if ((flags & shrink_aborts) != 0) check(peerheap_comm_abort(core));
  (void)peerheap_comm_check(core);  // a death is what the program is dealing with, so it is no unheard failure
  const std::uint64_t name = derived_name(parent.name(), text(how, ' ', parent.shrinks[how]++));
  const int rank = parent.rank() - static_cast<int>(std::distance(gone.begin(), gone.lower_bound(parent.rank())));
  const int size = parent.size() - static_cast<int>(gone.size());
  return make_comm(result, &parent, parent.gpu, config,
                   [=](Comm& child) { join_on_this_machine(child, name, rank, size); });
}

std::uint64_t name_of_next_growth(const Comm& comm) {
  (void)comm.usable_core();
  return derived_name(comm.name(), text("growth ", comm.growths));
}

Result grow(Comm& parent, int size, Handle* result, const Config* config) {
  const std::uint64_t name = name_of_next_growth(parent);
  if (size <= parent.size()) refuse("nRanks is ", size, ", and the communicator has ", parent.size(), " already");
  ++parent.growths;
  return make_comm(result, &parent, parent.gpu, config,
                   [=, rank = parent.rank()](Comm& child) { join_on_this_machine(child, name, rank, size); });
}

Result join_growth(const OwnId& id, int size, int rank, Handle* result, const Config* config) {
  check_rank(rank, size);
  if (id.machine != this_machine()) throw Error(Result::invalid_usage, only_real("ncclCommGrow to another machine"));
  return make_comm(result, nullptr, current_gpu(), config,
                   [=](Comm& comm) { join_on_this_machine(comm, id.name, rank, size); });
}

}  // namespace

extern "C" {

Result ncclGetUniqueId(UniqueId* id) {
  return guarded([&, caller = __builtin_return_address(0)] {
    is_in_real(caller) ? (void)call_real("ncclGetUniqueId", id) : (void)(need(id, "uniqueId") = make_id());
  });
}

Result ncclCommInitRankConfig(Handle* comm, int size, UniqueId id, int rank, Config* config) {
  return grouped([&] { return init_rank(comm, size, rank, {id}, config); });
}

Result ncclCommInitRank(Handle* comm, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

Result ncclCommInitRankScalable(Handle* comm, int size, int rank, int id_count, UniqueId* ids, Config* config) {
  return grouped([&] {
    if (id_count < 1 || id_count > size) refuse("nId is ", id_count, ", and must be from 1 to ", size);
    return init_rank(comm, size, rank, {&need(ids, "commIds"), ids + id_count}, config);
  });
}

Result ncclCommInitAll(Handle* comms, int size, const int* gpus) {
  return grouped([&] { return init_all(comms, size, gpus); });
}

Result ncclCommSplit(Handle comm, int color, int key, Handle* child, Config* config) {
  return entry<ncclCommSplit>(__func__, comm, color, key, child, config).run([&](Comm& it) {
    return split(it, color, key, child, config);
  });
}

Result ncclCommShrink(Handle comm, int* excluded, int count, Handle* child, Config* config, int flags) {
  return entry<ncclCommShrink>(__func__, comm, excluded, count, child, config, flags).run([&](Comm& it) {
    if (count < 1) refuse("excludeRanksCount is ", count, ", and must be positive");
    return shrink(it, {&need(excluded, "excludeRanksList"), static_cast<std::size_t>(count)}, child, config, flags);
  });
}

Result ncclCommGetUniqueId(Handle comm, UniqueId* id) {
  return entry<ncclCommGetUniqueId>(__func__, comm, id).query([&](Comm& it) {
    need(id, "uniqueId") = OwnId{.machine = this_machine(), .name = name_of_next_growth(it)}.packed();
  });
}

Result ncclCommGrow(Handle comm, int size, const UniqueId* id, int rank, Handle* grown, Config* config) {
  if (comm != nullptr)
    return entry<ncclCommGrow>(__func__, comm, size, id, rank, grown, config).run([&](Comm& it) {
      return grow(it, size, grown, config);
    });
  return grouped([&] {
    if (const auto own = OwnId::from(need(id, "uniqueId"))) return join_growth(*own, size, rank, grown, config);
    open_real_groups();
    return call_real("ncclCommGrow", comm, size, id, rank, grown, config);
  });
}
}

}  // namespace peerheap_nccl
