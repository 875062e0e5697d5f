#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "peerheap/data_type.hpp"

namespace peerheap::runtime {

/// The last calls that a rank's host has queued, for `peerheap status`. It takes no lock and no atomic addition, which
/// a small call would feel. So where threads race, an entry may be lost or mixed with another.
class FlightRecorder {
 public:
  struct Entry {
    const char* name = "";  // a literal
    std::uint64_t count = 0;
    std::optional<DataType> type{};  // with the count, of the call's first array
    int peer = -1;
  };

  void add(const Entry& entry) {
    const std::uint64_t number = calls_.load(relaxed);
    Slot& slot = slots_[number % slots_.size()];
    slot.name.store(entry.name, relaxed);
    slot.count.store(entry.count, relaxed);
    slot.type.store(entry.type ? static_cast<int>(*entry.type) : -1, relaxed);
    slot.peer.store(entry.peer, relaxed);
    calls_.store(number + 1, relaxed);
  }

  /// Such as "103 calls, ending with barrier(), 7 x all_reduce(1024 float32)".
  [[nodiscard]] std::string describe() const;

 private:
  static constexpr auto relaxed = std::memory_order_relaxed;

  struct Slot {
    std::atomic<const char*> name = "";
    std::atomic<std::uint64_t> count = 0;
    std::atomic<int> type = -1;
    std::atomic<int> peer = -1;

    [[nodiscard]] std::string describe() const;
  };

  std::atomic<std::uint64_t> calls_ = 0;
  std::array<Slot, 8> slots_;
};

}  // namespace peerheap::runtime
