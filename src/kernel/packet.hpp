// Eight bytes of data that announce their own arrival, and so need no fence.
//
// Each of a packet's two words holds 32 bits of data under a 32-bit flag, because only a single word is sure to arrive
// whole. No data value is special. Seeing a flag vouches for that word and for nothing else.
#pragma once

#include "kernel/kernel.hpp"

namespace peerheap::kernel {

inline constexpr std::size_t packet_payload = 8;

PEERHEAP_HOST_DEVICE std::size_t packets_for(std::size_t bytes) {
  return (bytes + packet_payload - 1) / packet_payload;
}

class PacketFlag {
 public:
  /// Flags repeat after this many steps. The top bit is always set, so cleared memory matches no step.
  static constexpr Word lap = Word{1} << 31;

  PEERHEAP_HOST_DEVICE explicit PacketFlag(Word step) : flag_(static_cast<std::uint32_t>(step | lap)) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE WordPair wrap(Word data) const {
    return {(Word{flag_} << 32) | (data & 0xFFFFFFFF), (Word{flag_} << 32) | (data >> 32)};
  }

  /// 0 if the packet has arrived whole. Several of these can be or-ed, with no branch.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t lack(WordPair packet) const {
    return (static_cast<std::uint32_t>(packet.first >> 32) ^ flag_) |
           (static_cast<std::uint32_t>(packet.second >> 32) ^ flag_);
  }

 private:
  std::uint32_t flag_;
};

/// These two do nothing if `wanted` is 0, and on a GPU take no branch for that.
PEERHEAP_HOST_DEVICE void load_if(std::uint32_t wanted, const std::byte* slot, WordPair& packet) {
#if defined(__CUDA_ARCH__)
  device::detail::ptx::load_relaxed_if(wanted, slot, packet.first, packet.second);
#else
  if (wanted != 0) packet = load<Order::relaxed>(reinterpret_cast<const WordPair*>(slot));
#endif
}

PEERHEAP_HOST_DEVICE void store_if(std::uint32_t wanted, std::byte* slot, WordPair packet) {
#if defined(__CUDA_ARCH__)
  device::detail::ptx::store_relaxed_if(wanted, slot, packet.first, packet.second);
#else
  if (wanted != 0) store<Order::relaxed>(reinterpret_cast<WordPair*>(slot), packet);
#endif
}

PEERHEAP_HOST_DEVICE Word payload(WordPair packet) { return (packet.second << 32) | (packet.first & 0xFFFFFFFF); }

}  // namespace peerheap::kernel
