// How the call of a send or a receive, and a wait for one, are packed for the host's reports.
#pragma once

#include "kernel/kernel.hpp"

namespace peerheap::kernel::p2p {

/// In the third word of the PackedCall.
inline constexpr Word up_to_flag = 1;
inline constexpr Word any_peer_flag = 2;

/// A wait for a message, in the one word that Status has for it.
struct MessageWait {
  Word word;

  PEERHEAP_HOST_DEVICE static MessageWait of(bool sends, Word tag, bool from_any, Word number) {
    return {static_cast<Word>(sends ? Operation::send : Operation::recv) | (tag << 8) | (Word{from_any} << 39) |
            (number << 40)};
  }
  [[nodiscard]] Word tag() const { return (word >> 8) % (Word{1} << 31); }
  [[nodiscard]] bool from_any() const { return (word >> 39) % 2 != 0; }
  [[nodiscard]] Word number() const { return word >> 40; }
};

}  // namespace peerheap::kernel::p2p
