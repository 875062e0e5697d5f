// Sixteen bytes of data that announce their own arrival, in three words.
//
// Each word holds up to 48 bits of data under a 16-bit flag, so two thirds of what is sent is payload. Whoever uses
// them must see to it that no word is left as it is for a whole lap of so short a flag.
#pragma once

#include "kernel/chunk.hpp"
#include "kernel/float16.hpp"
#include "kernel/kernel.hpp"

namespace peerheap::kernel {

/// What a thread moves at a time.
using Item = Chunk<16>;
inline constexpr std::uint32_t item_bytes = sizeof(Item);

class DensePackets {
 public:
  /// Flags repeat after this many rounds. The top bit is always set, so cleared memory matches no round.
  static constexpr Word lap = Word{1} << 15;

  /// A warp's items lie together: first the pairs of words, then the single ones.
  static constexpr std::uint32_t tile = warp_size * item_bytes;
  static constexpr std::uint32_t sent_bytes = 3 * sizeof(Word);  // for each item

  PEERHEAP_HOST_DEVICE static constexpr std::size_t room_for(std::size_t bytes) {
    return (bytes + tile - 1) / tile * warp_size * sent_bytes;
  }

  /// Where the tile that holds byte `at` starts in a slot. Within it, that byte is `at % tile`.
  PEERHEAP_HOST_DEVICE static constexpr std::size_t start_of(std::uint32_t at) {
    return std::size_t{at / tile} * warp_size * sent_bytes;
  }

  PEERHEAP_HOST_DEVICE DensePackets(std::byte* slot, Word round) : slot_(slot), flag_((round | lap) << 48) {}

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

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* tile_of(std::uint32_t at) const { return slot_ + start_of(at); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE WordPair* pair(std::uint32_t at) const {
    return reinterpret_cast<WordPair*>(tile_of(at)) + (at % tile / item_bytes);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* single(std::uint32_t at) const {
    return reinterpret_cast<Word*>(tile_of(at) + tile) + (at % tile / item_bytes);
  }

  std::byte* slot_;
  Word flag_;
};

}  // namespace peerheap::kernel
