// How machines agree on who remains in `shrink`, with no network but NCCL's, whose communicators need all their ranks.
//
// Each rank makes two of NCCL's ids when its communicator is made, and all ranks learn them. An id serves once.
//
// The ring. After a machine has shrunk, its first rank waits on its own link id, as one of two ranks. It also joins all
// link ids of the next machine, of which only that machine's first survivor answers. If none does by the deadline, it
// tries the machine after that. So the machines that are there form a ring, and a lost one breaks only the links to
// itself. The list of survivors goes round once, and then again with the id of their new communicator.
//
// A machine that is late. The id of its successor is used, so it cannot enter the ring, and finds nobody. It must not
// go on alone then. So those who skip a machine use up its ranks' ticket ids, as communicators of one rank, and a
// machine that is alone must get its own ticket.
#pragma once

#include "nccl/pending_comm.hpp"

namespace peerheap::runtime {

class SurvivorRing {
 public:
  struct Survivors {
    std::vector<bootstrap::RankSet> local_ranks;  // by machine
    nccl::Id id;                                  // for them to meet at, if they span machines
  };

  /// Collective.
  SurvivorRing(nccl::Comm& hosts, bootstrap::HostGroup& host_group, const char* operation);
  SurvivorRing(const SurvivorRing&) = delete;
  SurvivorRing& operator=(const SurvivorRing&) = delete;

  /// Uses up this rank's ids, which ends NCCL's threads that listen for them.
  ~SurvivorRing();

  [[nodiscard]] bool is_used() const { return is_used_; }

  /// Collective over the survivors of each machine, who are `here` on this one and make up `host_group`. A machine that
  /// is not there at `deadline` is dropped.
  Survivors agree(bootstrap::HostGroup& host_group, bootstrap::RankSet here, os::Clock::time_point deadline);

 private:
  struct Ids {
    nccl::Id link;
    nccl::Id ticket;
  };

  struct Successor {
    int machine;
    std::shared_ptr<nccl::Comm> link;  // null if there is none
  };

  std::string go_round(bootstrap::RankSet here, os::Clock::time_point deadline, const nccl::WaitPolicy& policy);
  [[nodiscard]] Successor find_successor(os::Clock::time_point deadline, const nccl::WaitPolicy& policy) const;
  [[nodiscard]] const Ids& own() const { return ids_[static_cast<std::size_t>(rank_map_.rank())]; }

  bootstrap::RankMap rank_map_;
  std::optional<int> gpu_;
  std::vector<Ids> ids_;  // by rank
  bool is_used_ = false;
  std::vector<nccl::Id> unused_;  // of this rank's
};

}  // namespace peerheap::runtime
