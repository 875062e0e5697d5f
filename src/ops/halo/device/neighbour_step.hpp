// One launch of a halo exchange, as one block sees it. It waits for the plan's neighbours alone, so it is no Step, and
// leaves the workspace as it is.
//
// Who writes what. In round n of a plan, block 0 of rank r writes its sequence number and direction to
// `arrivals[n % 2][r]` in the plan's memory on each neighbour, and waits until it has the same from each. A neighbour
// can be one round ahead and no more.
//
// Why ranks that differ are found. A plan's neighbours connect all ranks. So unless all make this call, one that makes
// it has a neighbour that does not, and stalls. call_state.hpp says how the others then see its call.
#pragma once

#include "kernel/call_state.hpp"

namespace peerheap::kernel {

struct Arrivals {
  Word from[2][rank_limit];
};

PEERHEAP_OUT_OF_LINE bool await_greeting(const Collective& collective, Word sequence, int peer, const Word* word,
                                         Word greeting) {
  const Workspace& workspace = collective.workspace;
  bool has_stalled = false;
  const auto tell_peers = [&](bool stalls) {
    has_stalled = stalls;
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < (workspace.comm.size - 1) * PackedCall::words; ++i) {
      WordPair* call = workspace.header(workspace.other(i / PackedCall::words))->stalled_calls[workspace.comm.rank];
      const int index = i % PackedCall::words;
      store<Order::relaxed>(call + index, stalls ? PacketFlag(sequence).wrap(collective.call.word[index]) : WordPair{});
    }
  };
  const auto has_come = [&] { return load<Order::cpu_only>(word) == greeting; };
  // It posts at every look, since another lane's clearing may have erased the call.
  if (!wait_for_caller(collective, sequence, peer, has_come, [&] { tell_peers(true); })) return false;
  if (has_stalled) tell_peers(false);
  return true;
}

template <Group G>
class NeighbourStep : public CallState<G> {
  using Base = CallState<G>;

 public:
  using Base::Base;

  /// `arrivals(rank)` is this round's half on that rank.
  template <class ArrivalsOn>
  PEERHEAP_HOST_DEVICE void greet(RankMask neighbours, ArrivalsOn arrivals) const {
    for_own(neighbours, [&](int peer) { store<Order::cpu_only>(arrivals(peer) + Base::comm().rank, greeting()); });
  }

  /// For all threads. The neighbours' grids have then started, and they send before they wait, so the next kernel
  /// cannot keep this one from ending.
  PEERHEAP_HOST_DEVICE void meet(RankMask neighbours, const Word* arrivals) {
    for_own(neighbours, [&](int peer) {
      const Word* word = arrivals + peer;
      Base::wait_for(
          [&] { return load<Order::cpu_only>(word) == greeting(); },
          [&](const Collective& call, Word number) { return await_greeting(call, number, peer, word, greeting()); });
    });
    Base::admit_once_checked(Base::comm().size);
  }

  PEERHEAP_HOST_DEVICE bool finish() { return Base::end(0); }

 private:
  /// It is never 0.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word greeting() const {
    return (Base::sequence() << 8) | (Base::collective().call.word[0] & 0xFF);
  }

  template <class Job>
  PEERHEAP_HOST_DEVICE void for_own(RankMask neighbours, Job job) const {
    if (Base::grid().block != 0 || !Base::ok()) return;
    PEERHEAP_NO_UNROLL
    for (int peer = lane_from_top(Base::group()); peer < Base::comm().size; peer += Base::group().size()) {
      if (has(neighbours, peer)) job(peer);
    }
  }
};

}  // namespace peerheap::kernel
