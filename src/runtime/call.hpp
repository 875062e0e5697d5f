#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "base/data_types.hpp"
#include "base/operations.hpp"
#include "memory/heap/location.hpp"
#include "peerheap/all_reduce.hpp"
#include "peerheap/device/detail/state.hpp"

namespace peerheap::runtime {

using device::detail::PackedCall;

/// Throws InvalidArgument unless `peer` is one of so many ranks.
void check_peer(const char* operation, int peer, int ranks);

/// Such as "collective 3" or "message 3".
std::string name_step(Operation operation, std::uint64_t sequence);

/// For a kernel::PadAction, which a signal pad's Call has as `input`. Its `output` is the timeout in nanoseconds.
const char* pad_action_name(std::size_t action);

/// All that the ranks of a collective must agree on. It is PackedCall with names. For a message, `output` is the tag,
/// `count` its bytes, and `input` has the flags of kernel/message_call.hpp.
/// From `all_gather` on, `input` is the one array that peers may reach, and `output` stands for the other sizes.
struct Call {
  Operation operation = Operation::none;
  std::uint8_t element = 0;  // an index into `element_types`
  ReduceOp op = ReduceOp::sum;
  Algorithm algorithm = Algorithm::automatic;
  std::uint16_t blocks = 0;
  std::uint16_t channel = 0;  // or the root
  std::uint64_t count : 41 = 0;
  std::uint64_t layout : 23 = 0;  // see kernel/layout_code.hpp
  std::uint64_t input = 0;        // from `identify`, or 0 for ordinary memory; for a halo, the number of its plan
  std::uint64_t output = 0;

  /// A number that is the same on all ranks for the same symmetric bytes. It ends in the offset, and is never 0.
  static std::uint64_t identify(const heap::Location& place) {
    return ((((place.buffer - 1) % buffer_numbers) + 1) << offset_bits) | place.offset;
  }

  static Call unpack(const PackedCall& packed) { return std::bit_cast<Call>(packed); }
  [[nodiscard]] PackedCall pack() const { return std::bit_cast<PackedCall>(*this); }

  [[nodiscard]] DataType type() const { return element_types[element].type; }

  /// Whether it is a receive from any rank.
  [[nodiscard]] bool is_from_any() const;

  /// Such as "wait_signal(channel 3)". Only a send or a receive shows its peer.
  [[nodiscard]] std::string describe(int peer) const;

  static constexpr std::uint64_t count_mask = (std::uint64_t{1} << 41) - 1;
  static constexpr std::uint32_t layout_mask = (1U << 23) - 1;
  static constexpr int offset_bits = 40;
  static constexpr std::uint64_t buffer_numbers = (std::uint64_t{1} << (64 - offset_bits)) - 1;
};

static_assert(std::endian::native == std::endian::little && sizeof(Call) == sizeof(PackedCall));

}  // namespace peerheap::runtime
