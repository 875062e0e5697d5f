// Moves an eager message into its slot, and out of it.
#pragma once

#include "ops/p2p/device/wire.hpp"

namespace peerheap::kernel::p2p {

class Slot {
 public:
  /// `slots` is the inbox's part for messages of so many bytes.
  PEERHEAP_HOST_DEVICE Slot(std::byte* slots, Word bytes, SlotUse at)
      : start_(slots + (at.slot * Slots::room(class_of(bytes)))),  // NOLINT(*-widening-of-multiplication-result)
        bytes_(static_cast<std::uint32_t>(bytes)),
        packets_(start_, at.use % DensePackets::lap) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE const DensePackets& packets() const { return packets_; }

  PEERHEAP_HOST_DEVICE void clear(Lanes lanes) const {
    PEERHEAP_NO_UNROLL
    for (auto i = static_cast<unsigned>(lanes.lane); i < Slots::room(class_of(bytes_)) / sizeof(WordPair);
         i += static_cast<unsigned>(lanes.size))
      store<Order::relaxed>(reinterpret_cast<WordPair*>(start_) + i, WordPair{});
  }

  /// The first item that this lane would pack, so that loading it can overlap with choosing a slot.
  PEERHEAP_HOST_DEVICE static Item head(Lanes lanes, const std::byte* data, Word bytes) {
    return read(data, bytes, static_cast<std::uint32_t>(lanes.lane) * item_bytes);
  }

  PEERHEAP_HOST_DEVICE void pack(Lanes lanes, const std::byte* data, Item head) const {
    const auto step = static_cast<std::uint32_t>(lanes.size) * item_bytes;
    PEERHEAP_NO_UNROLL
    for (auto at = static_cast<std::uint32_t>(lanes.lane) * item_bytes; at < bytes_; at += step) {
      const Item next = read(data, bytes_, at + step);
      packets_.send(at, head);
      head = next;
    }
  }

  /// Returns false if the packets stop coming. The sender may need a lock to go on, whose holder waits for this rank's.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool unpack(Lanes lanes, std::byte* data) const {
    constexpr int wait_limit = 100;
    const auto step = static_cast<std::uint32_t>(lanes.size) * item_bytes;
    int in_vain = 0;
    PEERHEAP_NO_UNROLL
    for (auto at = static_cast<std::uint32_t>(lanes.lane) * item_bytes; at < bytes_;) {
      // Two at a time, with no branch between their loads.
      const std::uint32_t second = at + step < bytes_ ? at + step : at;
      Item items[2];
      const bool arrived[2]{packets_.poll(at, items[0]), packets_.poll(second, items[1])};
      if (arrived[0] && arrived[1]) {
        items[0].write(data + at, bytes_ - at);
        if (second != at) items[1].write(data + second, bytes_ - second);
        at += 2 * step;
        in_vain = 0;
      } else if (++in_vain == wait_limit) {
        return false;
      }
    }
    return true;
  }

 private:
  PEERHEAP_HOST_DEVICE static Item read(const std::byte* data, Word bytes, std::uint32_t at) {
    return at < bytes ? Item::read(data + at, bytes - at) : Item{};
  }

  std::byte* start_;
  std::uint32_t bytes_;
  DensePackets packets_;
};

}  // namespace peerheap::kernel::p2p
