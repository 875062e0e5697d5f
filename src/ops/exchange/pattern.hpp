// Who copies what to whom. All-gather, all-to-all and broadcast differ only in this.
//
// A pattern has `of(sender, receiver)`, where one of the two is this rank.
#pragma once

#include "kernel/shards.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

/// Offsets in the sender's input and in the receiver's output.
struct Segment {
  std::size_t from;
  std::size_t to;
  std::size_t bytes;
};

/// Arrays that are rows of equal cells, of which the output's last ones may be short.
struct EvenPattern {
  enum class Cell : std::uint8_t { first, senders, receivers };

  std::size_t cell_bytes;
  std::size_t output_bytes;
  RankMask senders;
  RankMask receivers;
  Cell from;
  Cell to;

  /// Whether a sender's receivers all get the same bytes, in the same place.
  [[nodiscard]] bool same_for_all() const { return from != Cell::receivers; }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Segment of(int sender, int receiver) const {
    const auto index = [&](Cell cell) {
      return static_cast<unsigned>(cell == Cell::senders ? sender : 0) +
             static_cast<unsigned>(cell == Cell::receivers ? receiver : 0);
    };
    const Range place = share_of(output_bytes, cell_bytes, index(to));
    return {index(from) * cell_bytes, place.begin, has(senders, sender) && has(receivers, receiver) ? place.bytes : 0};
  }
};

/// An all-gather of shards that differ in size.
struct UnevenPattern {
  Shards shards;

  [[nodiscard]] PEERHEAP_HOST_DEVICE Segment of(int sender, int /*receiver*/) const {
    return {0, shards.start[sender], shards.bytes(sender)};
  }
};

/// This rank's side of an exchange.
struct Ends {
  Collective collective;
  const std::byte* input;
  std::size_t output_stride;  // between the ranks' copies, where peers write to them directly

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* output_of(int rank) const {
    return collective.output + ((rank - collective.workspace.comm.rank) * static_cast<std::ptrdiff_t>(output_stride));
  }
};

}  // namespace peerheap::kernel
