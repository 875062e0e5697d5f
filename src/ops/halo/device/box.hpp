// A strided box of an array, read and written as the stream of its bytes. Both ends of a message agree on that stream
// and on nothing else, so each may have its own strides and alignment.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernel/dense_packets.hpp"

namespace peerheap::kernel {

/// A stream is shorter than this.
inline constexpr std::size_t stream_limit = std::size_t{1} << 31;

/// Divides by multiplying, since a GPU has no instruction for it (Granlund and Montgomery, 1994).
struct Divisor {
  std::uint32_t value;
  std::uint32_t magic;
  std::uint32_t shift;

  static Divisor of(std::size_t value) {
    const auto shift = static_cast<std::uint32_t>(std::bit_width(value - 1));
    const std::uint64_t magic = ((((std::uint64_t{1} << shift) - value) << 32) / value) + 1;
    return {static_cast<std::uint32_t>(value), static_cast<std::uint32_t>(magic), shift};
  }

  /// Replaces `number`, which is below `stream_limit`, by the quotient, and returns the remainder.
  PEERHEAP_HOST_DEVICE std::uint32_t split(std::uint32_t& number) const {
    const std::uint32_t whole = number;
    number = (static_cast<std::uint32_t>((std::uint64_t{whole} * magic) >> 32) + whole) >> shift;
    return whole - (number * value);
  }
};

/// An axis between a box's innermost and outermost. Most boxes have none, once axes that continue each other are
/// merged.
struct Level {
  Divisor length;
  std::uint64_t stride;
};

/// All in bytes.
struct alignas(16) Box {
  std::uint64_t origin;
  std::uint64_t outer_stride;
  Divisor run;                // what is contiguous
  std::uint32_t unit : 5;     // the largest power of two, up to 16, that divides all of these
  std::uint32_t depth : 3;    // how many levels it has
  std::uint32_t ahead : 1;    // an item's units are visited from its second on, and the first last: see ThreadSubgroup
  std::uint32_t levels : 23;  // where they start in the plan's list
};

/// In place of a type that all narrow boxes of a launch can be moved in: each finds its own.
struct AnyUnit;

/// A box of one array.
class Cells {
 public:
  PEERHEAP_HOST_DEVICE Cells(std::byte* array, const Box& box, const Level* levels)
      : array_(array), box_(box), levels_(levels) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* first() const { return array_ + box_.origin; }

  /// Whether it can be moved in whole items.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_wide() const { return alignment() % item_bytes == 0; }

  /// Calls `function.operator()<Unit>()` with the widest type that this box can be moved in. For one that is not wide,
  /// that may be `Known`.
  template <class Known = AnyUnit, class Function>
  PEERHEAP_HOST_DEVICE void with_unit(Function function) const {
    [[maybe_unused]] const std::uint32_t bits = alignment();
    if (std::is_same_v<Known, Item> || is_wide()) {
      function.template operator()<Item>();
    } else if constexpr (!std::is_same_v<Known, AnyUnit>) {
      function.template operator()<Known>();
    } else if (bits % 8 == 0) {
      function.template operator()<std::uint64_t>();
    } else if (bits % 4 == 0) {
      function.template operator()<std::uint32_t>();
    } else if (bits % 2 == 0) {
      function.template operator()<std::uint16_t>();
    } else {
      function.template operator()<std::uint8_t>();
    }
  }

  /// The stream's bytes from `at`, with zeros for those from `end` on. `wait` runs between working out the addresses
  /// and using them, so that the arithmetic is off the critical path.
  template <class Known, class Wait>
  [[nodiscard]] PEERHEAP_HOST_DEVICE Item read(std::uint32_t at, std::uint32_t end, Wait wait) const {
    Item item;
    with_unit<Known>([&]<class Unit>() { item = read_in<Unit>(at, end, wait); });
    return item;
  }

  template <class Known = AnyUnit>
  [[nodiscard]] PEERHEAP_HOST_DEVICE Item read(std::uint32_t at, std::uint32_t end) const {
    return read<Known>(at, end, [] {});
  }

  /// Likewise `fetch(item)` runs once the addresses are known. Nothing is written if it returns false.
  template <class Known, class Fetch>
  PEERHEAP_HOST_DEVICE void write_from(std::uint32_t at, std::uint32_t end, Fetch fetch) const {
    with_unit<Known>([&]<class Unit>() { write_in<Unit>(at, end, fetch); });
  }

  PEERHEAP_HOST_DEVICE void write(std::uint32_t at, std::uint32_t end, const Item& item) const {
    write_from<AnyUnit>(at, end, Given{item});
  }

  /// Copies bytes `begin` to `end` between the box and `stream`, which is aligned and holds them as they are.
  template <bool inward>
  PEERHEAP_HOST_DEVICE void copy(Lanes lanes, std::byte* stream, std::uint32_t begin, std::uint32_t end) const {
#if defined(__CUDA_ARCH__)
    const bool by_run = box_.outer_stride == 0;  // a single one
#else
    const bool by_run = box_.outer_stride == 0 || box_.run.value >= item_bytes;
#endif
    if (!by_run) return with_unit([&]<class Unit>() { copy_items<Unit, inward>(lanes, stream, begin, end); });
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = begin, runs = at; at < end; runs = at) {
      const std::uint32_t rest = box_.run.value - box_.run.split(runs);
      const std::uint32_t bytes = rest < end - at ? rest : end - at;
      std::byte* own = first() + offset(at);
      kernel::copy(lanes, inward ? own : stream + at, inward ? stream + at : own, bytes);
      at += bytes;
    }
  }

  /// How far the stream's byte `at` lies from the box's first.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint64_t offset(std::uint32_t at) const {
    std::uint32_t positions[1]{at};
    std::uint64_t offsets[1];
    locate(positions, offsets);
    return offsets[0];
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t alignment() const {
    return static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(first())) | box_.unit;
  }

  template <class Unit>
  struct Units {
    static constexpr std::uint32_t count = item_bytes / sizeof(Unit);
    Unit at[count];

    [[nodiscard]] PEERHEAP_HOST_DEVICE Units rotated(bool really, std::uint32_t by) const {
      Units result;
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < count; ++k) result.at[k] = really ? at[(k + by) % count] : at[k];
      return result;
    }
  };

  struct Given {
    const Item& item;

    PEERHEAP_HOST_DEVICE bool operator()(Item& fetched) const {
      fetched = item;
      return true;
    }
  };

  template <class Unit, class Wait>
  [[nodiscard]] PEERHEAP_HOST_DEVICE Item read_in(std::uint32_t at, std::uint32_t end, Wait wait) const {
    Units<Unit> units{};
    const auto ready = [&] { return wait(), true; };
    visit<Unit>(at, end, ready, [&](int k, const std::byte* address) {
#if defined(__CUDA_ARCH__)
      units.at[k] = *reinterpret_cast<const Unit*>(address);
#else
      std::memcpy(&units.at[k], address, sizeof(Unit));
#endif
    });
    return same_bits<Item>(units.rotated(box_.ahead, units.count - 1));
  }

  template <class Unit, class Fetch>
  PEERHEAP_HOST_DEVICE void write_in(std::uint32_t at, std::uint32_t end, Fetch fetch) const {
    Units<Unit> units;
    const auto ready = [&] {
      Item item{};
      const bool fetched = fetch(item);
      units = same_bits<Units<Unit>>(item).rotated(box_.ahead, 1);
      return fetched;
    };
    visit<Unit>(at, end, ready, [&](int k, std::byte* address) {
#if defined(__CUDA_ARCH__)
      *reinterpret_cast<Unit*>(address) = units.at[k];
#else
      std::memcpy(address, &units.at[k], sizeof(Unit));
#endif
    });
  }

  template <class Unit, bool inward>
  PEERHEAP_HOST_DEVICE void copy_items(Lanes lanes, std::byte* stream, std::uint32_t begin, std::uint32_t end) const {
    constexpr std::uint32_t in_flight = sizeof(Unit) < 8 ? 1 : sizeof(Unit) / 4;
    const std::uint32_t round = static_cast<std::uint32_t>(lanes.size) * item_bytes;
    PEERHEAP_NO_UNROLL
    for (auto start = begin + (static_cast<std::uint32_t>(lanes.lane) * item_bytes); start < end;
         start += in_flight * round) {
      Item items[in_flight]{};
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < in_flight; ++k) {
        const std::uint32_t at = start + (k * round);
        if (at < end) items[k] = inward ? Item::read(stream + at) : read_in<Unit>(at, end, [] {});
      }
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < in_flight; ++k) {
        const std::uint32_t at = start + (k * round);
        if (at < end) inward ? write_in<Unit>(at, end, Given{items[k]}) : items[k].write(stream + at);
      }
    }
  }

  /// Several at once, so that no branch lies between the accesses that follow, and a GPU has them in flight together.
  template <std::size_t count>
  PEERHEAP_HOST_DEVICE void locate(std::uint32_t (&positions)[count], std::uint64_t (&offsets)[count]) const {
    PEERHEAP_UNROLL
    for (std::size_t k = 0; k < count; ++k) offsets[k] = box_.run.split(positions[k]);
    PEERHEAP_NO_UNROLL
    for (std::uint32_t depth = 0; depth < box_.depth; ++depth) {
      const Level level = levels_[box_.levels + depth];
      PEERHEAP_UNROLL
      for (std::size_t k = 0; k < count; ++k) offsets[k] += level.length.split(positions[k]) * level.stride;
    }
    PEERHEAP_UNROLL
    for (std::size_t k = 0; k < count; ++k) offsets[k] += positions[k] * box_.outer_stride;
  }

  template <class Unit, class Ready, class Access>
  PEERHEAP_HOST_DEVICE void visit(std::uint32_t at, std::uint32_t end, Ready ready, Access access) const {
    constexpr std::uint32_t units = item_bytes / sizeof(Unit);
    constexpr std::uint32_t batch = units <= 8 ? units : 4;  // more would not fit the registers
    PEERHEAP_UNROLL
    for (std::uint32_t first = 0; first < units; first += batch) {
      const auto position = [&](std::uint32_t k) {
        const std::uint32_t unit = first + k + 1 == units && box_.ahead ? 0 : first + k + box_.ahead;
        return at + (unit * std::uint32_t{sizeof(Unit)});
      };
      std::uint32_t positions[batch];
      std::uint64_t offsets[batch];
      if (units > 1 && box_.run.value == sizeof(Unit) && box_.depth == 0) {  // a column, which needs no division
        const std::uint64_t start = ((at / sizeof(Unit)) + first + box_.ahead) * box_.outer_stride;
        PEERHEAP_UNROLL
        for (std::uint32_t k = 0; k < batch; ++k) offsets[k] = start + (k * box_.outer_stride);
        if (first + batch == units && box_.ahead) offsets[batch - 1] -= units * box_.outer_stride;
      } else {
        PEERHEAP_UNROLL
        for (std::uint32_t k = 0; k < batch; ++k) positions[k] = position(k);
        locate(positions, offsets);
      }
      std::byte* addresses[batch];
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < batch; ++k) compute_now(addresses[k] = this->first() + offsets[k]);
      if (first == 0 && !ready()) return;
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < batch; ++k) {
        if (position(k) < end) access(static_cast<int>(first + k), addresses[k]);
      }
    }
  }

  std::byte* array_;
  Box box_;
  const Level* levels_;
};

}  // namespace peerheap::kernel
