#pragma once

#include <cstring>

#include "conformance/harness.hpp"
#include "ops/p2p/messenger.hpp"
#include "runtime/context.hpp"

namespace peerheap::test {

/// A rank's messages, side by side in one array, with a guard byte after each. What they hold follows from their two
/// ranks, a number and the round.
class Mail {
 public:
  Mail(Rank& rank, std::size_t room) : rank_(rank), arena_(rank, room, false), start_(arena_.place({})), room_(room) {}

  Send to(int peer, int tag, std::size_t number, std::size_t bytes) {
    return {add({true, peer, number, bytes}), peer, tag};
  }
  Recv from(int peer, int tag, std::size_t number, std::size_t bytes) {
    return {add({false, peer, number, bytes}), peer, tag};
  }

  /// Writes what is to be sent, and spoils the rest.
  void load(std::size_t round = 0) {
    round_ = round;
    arena_.place(image(false));
  }

  void check() { EXPECT_TRUE(same_values(DataType::byte, image(true), arena_.take())) << "in round " << round_; }

 private:
  struct Entry {
    bool sent;
    int peer;
    std::size_t number;
    std::size_t bytes;
    std::size_t offset = 0;
  };

  ArrayRef add(Entry entry) {
    // Two in three start at a multiple of 16 bytes.
    entry.offset = entries_.size() % 3 == 2 ? used_ : round_up(used_, 16);
    used_ = entry.offset + entry.bytes + 1;
    if (used_ > room_) throw std::logic_error("the test needs more room");
    entries_.push_back(entry);
    return {start_ + entry.offset, entry.bytes};
  }

  [[nodiscard]] Bytes image(bool delivered) const {
    Bytes whole(used_, std::byte{0x5A});
    for (const Entry& entry : entries_) {
      if (!entry.sent && !delivered) continue;
      const auto [from, to] = entry.sent ? std::pair(rank_.me, entry.peer) : std::pair(entry.peer, rank_.me);
      const std::size_t seed =
          (((((round_ << 16) + entry.number) * rank_limit) + static_cast<unsigned>(from)) * rank_limit) +
          static_cast<unsigned>(to);
      const Bytes values = support::random_values(DataType::byte, std::min(entry.bytes, period), seed);
      for (std::size_t at = 0; at < entry.bytes; at += period)
        std::memcpy(&whole[entry.offset + at], values.data(), std::min(period, entry.bytes - at));
    }
    return whole;
  }

  static constexpr std::size_t period = 65521;

  Rank& rank_;
  Arena arena_;
  std::byte* start_;
  std::size_t room_;
  std::size_t used_ = 0;
  std::size_t round_ = 0;
  std::vector<Entry> entries_;
};

inline ops::Connections& connections_of(const Rank& rank) {
  return ops::Messenger::of(detail::context_of(rank.comm)).connections();
}

inline std::size_t row_bytes(const Rank& rank) {
  const ops::Connections& connections = connections_of(rank);
  return std::size_t{connections.channels()} * connections.chunk_bytes();
}

/// More than a ring holds.
inline std::size_t very_large(const Rank& rank) { return (6 * row_bytes(rank)) + 12345; }

}  // namespace peerheap::test
