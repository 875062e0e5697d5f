// A reduction of one packet from every rank, for the algorithms that push.
//
// A short call takes as long as its instructions do, one after another. So all that does not depend on the step is
// worked out ahead of it, an address is the last one plus a stride, and a rank is left out by a bit of a mask.
#pragma once

#include "kernel/accumulator.hpp"
#include "kernel/packet.hpp"
#include "kernel/step.hpp"

namespace peerheap::kernel {

/// The inbox slots, as one thread sees them. Its calls count bytes of payload from `offset`.
template <class R>
class PacketSum {
 public:
  using Payload = Chunk<packet_payload>;

  PEERHEAP_HOST_DEVICE PacketSum(const Workspace& workspace, std::uint32_t offset)
      : workspace_(workspace),
        sent_(workspace.comm.at<std::byte>(0, workspace.inbox(0, workspace.comm.rank) + (2 * offset))),
        received_(workspace.comm.here<std::byte>(workspace.inbox(0, 0) + (2 * offset))),
        half_(workspace.inbox(1, 0) - workspace.inbox(0, 0)) {
    keep(sent_, received_, half_);
  }

  /// For one batch of ranks: sends `payload(k)` to rank `first + k`, if that is among the receivers.
  template <Group G, class PayloadFor>
  PEERHEAP_HOST_DEVICE void send_each(const Step<G>& step, RankMask receivers, int first, std::uint32_t at,
                                      PayloadFor payload) const {
    const std::uint64_t stride = workspace_.comm.stride;
    std::byte* slot = sent_ + (static_cast<unsigned>(first) * stride) + place(step, at);
    const auto wanting = static_cast<std::uint32_t>(receivers >> first);
    PEERHEAP_UNROLL
    for (int k = 0; k < R::batch; ++k, slot += stride) {
      keep(slot);
      store_if(wanting & (1U << k), slot, step.flag().wrap(same_bits<Word>(payload(k))));
    }
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE void send(const Step<G>& step, RankMask receivers, std::uint32_t at, Payload payload) const {
    PEERHEAP_NO_UNROLL
    for (int first = 0; first < (R::many ? workspace_.comm.size : 1); first += R::batch)
      send_each(step, receivers, first, at, [&](int /*k*/) { return payload; });
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE void prefetch(const Step<G>& step, int sender, std::uint32_t bytes) const {
    kernel::prefetch(slot_of(received_ + place(step, 0), sender), 2 * std::size_t{bytes});
  }

  /// Polls a batch of packets at once, so that waiting for them takes one round trip and not one each.
  /// They show that the peers' blocks have started, so it admits the next kernel.
  template <Group G>
  PEERHEAP_HOST_DEVICE bool receive(Step<G>& step, std::uint32_t at, Payload mine,
                                    Accumulator<R, packet_payload>& total) const {
    const Handle& comm = workspace_.comm;
    const PacketFlag flag = step.flag();
    PEERHEAP_NO_UNROLL
    for (int first = 0; step.ok();) {
      const std::byte* slots = slot_of(received_ + place(step, at), first);
      auto senders = static_cast<std::uint32_t>(workspace_.peers >> first);
      keep(slots, senders);
      WordPair packets[R::batch];
      PEERHEAP_UNROLL
      for (WordPair& packet : packets) packet = flag.wrap(same_bits<Word>(mine));
      const auto have_come = [&] {
        PEERHEAP_UNROLL
        for (int k = 0; k < R::batch; ++k) load_if(senders & (1U << k), slot_of(slots, k), packets[k]);
        std::uint32_t lack = 0;
        PEERHEAP_UNROLL
        for (const WordPair& packet : packets) lack |= flag.lack(packet);
        return lack == 0;
      };
      if (!step.poll_briefly(have_come)) [[unlikely]] {
        int late = 0;
        PEERHEAP_UNROLL
        for (int k = R::batch - 1; k >= 0; --k) late = flag.lack(packets[k]) != 0 ? k : late;
        step.await(reinterpret_cast<const WordPair*>(slot_of(slots, late)), first + late);
        continue;
      }
      const bool is_last = !R::many || first + R::batch >= comm.size;
      if (is_last) admit_next_kernel();
      PEERHEAP_UNROLL
      for (int k = 0; k < R::batch; ++k) {
        if (k < R::fewest || first + k < comm.size) total.take(first + k, same_bits<Payload>(payload(packets[k])));
      }
      if (is_last) return true;
      first += R::batch;
    }
    return false;
  }

 private:
  template <Group G>
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t place(const Step<G>& step, std::uint32_t at) const {
    return (static_cast<unsigned>(step.parity()) * half_) + (2 * at);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE const std::byte* slot_of(const std::byte* first, int sender) const {
    return first + (std::size_t{static_cast<unsigned>(sender)} * workspace_.inbox_slot);
  }

  const Workspace& workspace_;
  std::byte* sent_;  // rank 0's slot for this rank, and this rank's for rank 0, in an even step
  const std::byte* received_;
  std::uint32_t half_;
};

}  // namespace peerheap::kernel
