// Sixteen bytes of a face that announce their own arrival, in three words.
//
// Each word holds up to 48 bits of data under a 16-bit flag, so two thirds of what is sent is payload. So short a flag
// will do because every word of a plan's inbox is rewritten in every other round: what a reader can find instead of
// round n's word is only that of round n - 2, or cleared memory.
#pragma once

#include "protocol/halo/box.hpp"

namespace peerheap::protocol {

class FacePackets {
 public:
  /// A warp's items lie together: first the pairs of words, then the single ones.
  static constexpr std::uint32_t tile = warp_size * item_bytes;
  static constexpr std::uint32_t sent_bytes = 3 * sizeof(Word);  // for each item

  static constexpr std::size_t room_for(std::size_t bytes) {
    return (bytes + tile - 1) / tile * warp_size * sent_bytes;
  }

  PEERHEAP_HOST_DEVICE FacePackets(std::byte* slot, Word round) : slot_(slot), flag_((round | 0x8000) << 48) {}

  PEERHEAP_HOST_DEVICE void send(std::uint32_t at, const Item& item) const {
    const auto data = same_bits<WordPair>(item);
    store<Order::relaxed>(pair(at), WordPair{flag_ | (data.first & mask), flag_ | (data.second & mask)});
    store<Order::relaxed>(single(at), flag_ | (data.first >> 48) | (data.second >> 48 << 16));
  }

  /// Whether the item has arrived whole.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool poll(std::uint32_t at, Item& item) const {
    const WordPair low = load<Order::relaxed>(pair(at));
    const Word high = load<Order::relaxed>(single(at));
    item = same_bits<Item>(WordPair{(low.first & mask) | (high << 48), (low.second & mask) | (high >> 16 << 48)});
    return ((low.first ^ flag_) | (low.second ^ flag_) | (high ^ flag_)) <= mask;
  }

 private:
  static constexpr Word mask = (Word{1} << 48) - 1;

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* tile_of(std::uint32_t at) const {
    return slot_ + (std::size_t{at / tile} * warp_size * sent_bytes);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE WordPair* pair(std::uint32_t at) const {
    return reinterpret_cast<WordPair*>(tile_of(at)) + (at % tile / item_bytes);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* single(std::uint32_t at) const {
    return reinterpret_cast<Word*>(tile_of(at) + tile) + (at % tile / item_bytes);
  }

  std::byte* slot_;
  Word flag_;
};

}  // namespace peerheap::protocol
