// One launch of a collective among all ranks, as one block sees it: its number, and the check that all made the same
// call. call_state.hpp has its waits and its failure.
//
// Who writes what. In step n, block 0 of each rank posts its call to `calls[n % 2][rank]` on every peer, as packets.
//
// Why slots can be reused, whatever the sizes and algorithms of the steps. No rank finishes step n + 1 before it has
// every peer's call of that step, and a peer posts that only after all its blocks have finished step n. So when a rank
// writes to the half of parity n in step n + 2, nobody still reads what step n put there. Until then it may not even
// write to its own staging area there, from which a peer may be fetching.
//
// Why a stale packet is never taken for a new one. Call slots are rewritten every other step. Inbox words that a step
// does not use are cleared twice a lap of the packet flag.
#pragma once

#include "kernel/call_state.hpp"

namespace peerheap::kernel {

/// One word of a call, on its way to one peer and back, in an even step.
struct CallPacket {
  WordPair* sent;
  WordPair* received;
  Word word;
  int peer;
  bool is_first;

  /// Beyond the last peer's, it gives one that nobody uses.
  PEERHEAP_HOST_DEVICE static CallPacket at(const Collective& collective, int index) {
    const Handle& comm = collective.workspace.comm;
    const unsigned word = static_cast<unsigned>(index) % PackedCall::words;
    const int peer = collective.workspace.other(static_cast<int>(static_cast<unsigned>(index) / PackedCall::words));
    const auto offset = [&](int sender) {
      const unsigned packets = (static_cast<unsigned>(sender) * PackedCall::words) + word;
      return static_cast<std::uint32_t>(offsetof(Header, calls) + (packets * sizeof(WordPair)));
    };
    return {comm.at<WordPair>(peer, offset(comm.rank)), comm.here<WordPair>(offset(peer)), collective.call.word[word],
            peer, word == 0};
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE static CallPacket first(const G& group, const Collective& collective) {
    return at(collective, lane_from_top(group));
  }
};

template <Group G>
class Step : public CallState<G> {
  using Base = CallState<G>;

 public:
  using Base::comm, Base::grid, Base::group, Base::ok, Base::sync, Base::workspace;

  static constexpr Word clearing_period = PacketFlag::lap / 2;

  /// After `wait_for_stream`.
  PEERHEAP_HOST_DEVICE Step(const G& threads, Grid place, const Collective& call)
      : Step(threads, place, call, CallPacket::first(threads, call)) {}

  /// Waits for the stream itself, for a kernel so short that it counts what is worked out before that. `load_first`
  /// runs ahead of the load of the step's number, so that the two latencies overlap.
  template <class LoadFirst, class... Known>
  PEERHEAP_HOST_DEVICE static Step after_stream(const G& threads, Grid place, const Collective& call,
                                                LoadFirst load_first, Known... known) {
    CallPacket packet = CallPacket::first(threads, call);
    keep(packet.sent, packet.received, packet.word);
    wait_for_stream(packet.sent, packet.received, packet.word, call.workspace.progress, known...);
    load_first();
    return Step(threads, place, call, packet);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE int parity() const { return static_cast<int>(number() & 1); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE PacketFlag flag() const { return PacketFlag(number()); }

  /// Tells every peer what this rank called. With `synchronizing`, that also releases the stream's earlier writes.
  template <Order order = Order::cpu_only>
  PEERHEAP_HOST_DEVICE void post_call() const {
    if (grid().block != 0 || !ok()) return;
    for_own_packets([&](const CallPacket& packet) { store<order>(in_half(packet.sent), flag().wrap(packet.word)); });
  }

  /// Block 0 waits for every peer's call and compares it. Every step needs this or `open_buffers`. The outcome reaches
  /// the whole block with the next `sync`.
  PEERHEAP_HOST_DEVICE void check_calls() {
    check_calls([](int /*peer*/) {});
  }

  /// `fetch_ahead(peer)` runs with each poll of a peer, so that the latency of its loads overlaps with the poll's.
  template <class FetchAhead>
  PEERHEAP_HOST_DEVICE void check_calls(FetchAhead fetch_ahead) {
    if (grid().block == 0) receive_calls<Order::cpu_only>(fetch_ahead);
  }

  /// For all threads, after `check_calls`. The calls prove that every rank's grid has started, so the next kernel need
  /// not wait for any data.
  PEERHEAP_HOST_DEVICE void admit_next_kernel_early() const { Base::admit_once_checked(call_packets()); }

  /// For one that `poll_briefly` has not found.
  PEERHEAP_HOST_DEVICE bool await(const WordPair* packet, int peer) {
    return Base::keep_waiting(
        [&](const Collective& call, Word sequence) { return await_packet(call, sequence, peer, packet, flag()); });
  }

  /// The value of `failed_peer`, to pass to `stop_if` once it is needed.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word failed_peer() const {
    device::detail::finish_cpu_loads();
    return workspace().header()->signals.failed_peer(static_cast<unsigned>(grid().block));
  }

  /// The reason for a peer's failure travels between the hosts, so this waits until it comes as an abort.
  PEERHEAP_HOST_DEVICE void stop_if(Word failed_peer) {
    if (failed_peer == 0 || !ok()) return;
    await_counter(Base::collective(), Base::sequence(), static_cast<int>(failed_peer - 1), nullptr, 0);
    Base::fail();
  }

  /// The opening barrier of a step that touches the peers' own buffers. Posting the call offers this rank's, and the
  /// block acquires and checks all calls. On GPU memory, posting needs no fence: the buffers were written by kernels
  /// that have ended, so they are in their owner's L2 cache, which is where peers reach them. On host memory, where
  /// polls of one line take turns, block 0 checks for all, and releases `opened`.
  PEERHEAP_HOST_DEVICE bool open_buffers(bool releases = false) {
    Word* const opened = &workspace().progress->opened;
    const bool is_relayed = workspace().in_host_memory && grid().blocks > 1;
    if (is_relayed && grid().block != 0) {
      if (group().lane() == 0) Base::template wait_for_counter<Order::synchronizing>(comm().rank, opened, number() + 1);
      return sync();
    }
    releases || workspace().in_host_memory ? post_call<Order::synchronizing>() : post_call();
    Word failed = 0;  // read with each poll: as late as the calls, and at no cost in time
    receive_calls<Order::synchronizing>([&](int /*peer*/) { failed = failed_peer(); });
    stop_if(failed);
    if (sync() && is_relayed && group().lane() == 0) store<Order::synchronizing>(opened, number() + 1);
    return ok();
  }

  /// For all threads, once they have read all that they will from the staging area.
  PEERHEAP_HOST_DEVICE void close_staging() {
    if (sync() && group().lane() == 0) stop_if(failed_peer());
  }

  PEERHEAP_HOST_DEVICE bool finish() {
    return finish([](int /*sender*/) { return std::size_t{0}; });
  }

  /// Ends the step. `packets_used(sender)` tells how much of that inbox slot the whole grid used.
  /// Returns true in the one block that is to fill the output with NaN, which it has done if that is contiguous.
  template <class PacketsUsed>
  PEERHEAP_HOST_DEVICE bool finish(PacketsUsed packets_used) {
    if (number() % clearing_period < 2 && ok()) [[unlikely]] {
      const Lanes all{(grid().block * group().size()) + group().lane(), grid().blocks * group().size()};
      PEERHEAP_NO_UNROLL
      for (int sender = 0; sender < comm().size; ++sender)
        clear_inbox(workspace(), all, workspace().inbox(parity(), sender), packets_used(sender));
      device::detail::flush_gpu_writes();  // on a GPU the next call is posted with no release of its own
    }
    return Base::end(1);
  }

 private:
  PEERHEAP_HOST_DEVICE Step(const G& threads, Grid place, const Collective& call, const CallPacket& first_packet)
      : Base(threads, place, call), first_packet_(first_packet) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word number() const { return Base::progress().first; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int call_packets() const { return (comm().size - 1) * PackedCall::words; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE WordPair* in_half(WordPair* even) const {
    return reinterpret_cast<WordPair*>(reinterpret_cast<std::byte*>(even) +
                                       (static_cast<unsigned>(parity()) * sizeof(Header::calls[0])));
  }

  template <class Job>
  PEERHEAP_HOST_DEVICE void for_own_packets(Job job) const {
    CallPacket packet = first_packet_;
    PEERHEAP_NO_UNROLL
    for (int index = lane_from_top(group()); index < call_packets();
         packet = CallPacket::at(Base::collective(), index)) {
      job(packet);
      index += group().size();
      if (index >= call_packets()) break;
    }
  }

  template <Order order, class FetchAhead>
  PEERHEAP_HOST_DEVICE void receive_calls(FetchAhead fetch_ahead) {
    for_own_packets([&](const CallPacket& packet) {
      WordPair theirs{};
      const auto has_come = [&] {
        if (packet.is_first) fetch_ahead(packet.peer);
        return flag().lack(theirs = load<order>(in_half(packet.received))) == 0;
      };
      if (!ok() || (Base::poll_briefly(has_come) && payload(theirs) == packet.word)) return;
      if (!await_whole_call(Base::collective(), packet.peer, Base::progress())) return Base::fail();
      if (order == Order::synchronizing) (void)has_come();  // to acquire it
    });
  }

  CallPacket first_packet_;
};

}  // namespace peerheap::kernel
