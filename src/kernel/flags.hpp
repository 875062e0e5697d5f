// How a block of a step hands data to the same block of every peer, any number of times.
//
// Block b of rank r alone writes `flags[b][r]` on each peer, by a release store that block b there acquires. Its value
// is how often the block has done so. All ranks make the same calls and so keep the same count, which only grows.
#pragma once

#include "kernel/step.hpp"

namespace peerheap::kernel {

struct AllPeers {
  PEERHEAP_HOST_DEVICE static int count(const Workspace& workspace) { return workspace.comm.size - 1; }
  PEERHEAP_HOST_DEVICE static int at(const Workspace& workspace, int index) { return workspace.other(index); }
};

/// The next rank and the one before. The other peers' flags lag until a step raises them, which then skips ahead.
struct RingNeighbours {
  PEERHEAP_HOST_DEVICE static int count(const Workspace& workspace) {
    return workspace.comm.size > 2 ? 2 : workspace.comm.size - 1;
  }
  PEERHEAP_HOST_DEVICE static int at(const Workspace& workspace, int index) {
    return workspace.other(index == 0 ? 0 : workspace.comm.size - 2);
  }
};

template <Group G, class Peers = AllPeers>
class Flags {
 public:
  PEERHEAP_HOST_DEVICE explicit Flags(Step<G>& step) : step_(step), count_(load<Order::relaxed>(kept_count())) {}

  /// Releases this block's writes. `read_peers` says that it has been reading the peers' own buffers.
  template <Order order = Order::synchronizing>
  PEERHEAP_HOST_DEVICE void arrive(bool read_peers = false) {
    const G& group = step_.group();
    const Workspace& workspace = step_.workspace();
    ++count_;
    if (!step_.sync()) return;
    if (group.lane() == group.size() - 1) store<Order::relaxed>(kept_count(), count_);
    if (group.lane() >= Peers::count(workspace)) return;
    if (read_peers) step_.stop_if(step_.failed_peer());
    PEERHEAP_NO_UNROLL
    for (int i = group.lane(); step_.ok() && i < Peers::count(workspace); i += group.size()) {
      store<order>(&workspace.header(Peers::at(workspace, i))->flags[step_.grid().block][workspace.comm.rank], count_);
    }
  }

  /// Acquires what the peers' blocks have released by as many arrivals. All threads get the same answer.
  template <Order order = Order::synchronizing>
  PEERHEAP_HOST_DEVICE bool meet() {
    const Workspace& workspace = step_.workspace();
    PEERHEAP_NO_UNROLL
    for (int i = step_.group().lane(); step_.ok() && i < Peers::count(workspace); i += step_.group().size()) {
      const int peer = Peers::at(workspace, i);
      step_.template wait_for_counter<order>(peer, &workspace.header()->flags[step_.grid().block][peer], count_);
    }
    return step_.sync();
  }

  /// The closing barrier of a step that has only read the peers' own buffers. On a GPU it needs no fence: what those
  /// loads gave has been used before the block's barrier, so they are over.
  PEERHEAP_HOST_DEVICE void close_buffers() {
    arrive<Order::cpu_only>();
    if (step_.ok() && step_.group().lane() == step_.group().size() - 1) step_.stop_if(step_.failed_peer());
    meet<Order::cpu_only>();
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* kept_count() const {
    return &step_.workspace().progress->meetings[step_.grid().block];
  }

  Step<G>& step_;
  Word count_;
};

}  // namespace peerheap::kernel
