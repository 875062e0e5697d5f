// A reduction of one packet from every rank, for the algorithms that push.
#pragma once

#include "kernel/accumulator.hpp"
#include "kernel/packet.hpp"
#include "kernel/step.hpp"

namespace peerheap::kernel {

PEERHEAP_HOST_DEVICE bool is_peer(const Handle& comm, int rank) { return rank < comm.size && rank != comm.rank; }

template <class R>
PEERHEAP_HOST_DEVICE void send_to_all(const Handle& comm, RankMask receivers, std::uint32_t slot, WordPair packet) {
  PEERHEAP_NO_UNROLL
  for (int first = 0; first < (R::many ? comm.size : 1); first += R::batch) {
    PEERHEAP_UNROLL
    for (int k = 0; k < R::batch; ++k) {
      if (has(receivers, first + k)) store<Order::relaxed>(comm.at<WordPair>(first + k, slot), packet);
    }
  }
}

/// Polls a batch of packets at once, so that waiting for them takes one round trip and not one each.
template <Group G, class R>
PEERHEAP_HOST_DEVICE bool receive_sum(Step<G>& step, std::uint32_t first_slot, WordPair mine,
                                      Accumulator<R, packet_payload>& total) {
  constexpr int batch = R::batch;
  const Handle& comm = step.comm();
  PEERHEAP_NO_UNROLL
  for (int first = 0; first < (R::many ? comm.size : 1); first += batch) {
    WordPair packets[batch];
    PEERHEAP_UNROLL
    for (WordPair& packet : packets) packet = mine;
    const auto arrived = [&] {
      PEERHEAP_UNROLL
      for (int k = 0; k < batch; ++k) {
        const std::uint32_t slot = first_slot + (static_cast<unsigned>(first + k) * step.workspace().inbox_slot);
        if (is_peer(comm, first + k)) packets[k] = load<Order::relaxed>(comm.here<WordPair>(slot));
      }
      std::uint32_t lack = 0;
      PEERHEAP_UNROLL
      for (const WordPair& packet : packets) lack |= step.flag().lack(packet);
      return lack == 0;
    };
    const auto awaited = [&] {
      int peer = 0;
      PEERHEAP_UNROLL
      for (int k = batch - 1; k >= 0; --k) peer = step.flag().lack(packets[k]) != 0 ? first + k : peer;
      return peer;
    };
    if (!step.wait_for(arrived, awaited)) return false;
    PEERHEAP_UNROLL
    for (int k = 0; k < batch; ++k) {
      if (k == 0 || first + k < comm.size) total.take(first + k, same_bits<Chunk<packet_payload>>(payload(packets[k])));
    }
  }
  return true;
}

}  // namespace peerheap::kernel
