// Ranks' parts of an array, side by side in another order, as a collective within one machine needs them. Pure logic.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "exec/schedule.hpp"

namespace peerheap::ops::internode {

/// By rank.
using Parts = std::vector<std::span<std::byte>>;

inline std::span<std::byte> at(const Parts& parts, int rank) { return parts[static_cast<std::size_t>(rank)]; }

/// The same range of each, as far as it has one.
inline Parts cut(Parts parts, std::size_t begin, std::size_t most) {
  for (auto& part : parts) {
    part = part.subspan(std::min(begin, part.size()));
    part = part.first(std::min(most, part.size()));
  }
  return parts;
}

class Packing {
 public:
  /// Parts that lie in `order` already stay where they are. Others go to `room`.
  Packing(const Parts& parts, const std::vector<int>& order, std::byte* room) : data_(room), offsets_(parts.size()) {
    for (const int rank : order) {
      const std::span<std::byte> part = at(parts, rank);
      offsets_[static_cast<std::size_t>(rank)] = bytes_;
      bytes_ += part.size();
      if (part.empty()) continue;
      if (runs_.empty() || runs_.back().data() + runs_.back().size() != part.data()) runs_.emplace_back(part.data(), 0);
      runs_.back() = {runs_.back().data(), runs_.back().size() + part.size()};
    }
    if (runs_.size() != 1) return;
    data_ = runs_.front().data();
    runs_.clear();
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] std::size_t offset(int rank) const { return offsets_[static_cast<std::size_t>(rank)]; }

  void pack(exec::Schedule& schedule) const { copy(schedule, /*inward=*/true); }
  void unpack(exec::Schedule& schedule) const { copy(schedule, /*inward=*/false); }

 private:
  /// How many runs from `first` on are equally long and evenly spaced, as those of one rail are. A few go one by one.
  [[nodiscard]] std::size_t slabs_from(std::size_t first) const {
    constexpr std::size_t fewest = 4;
    const auto gap_before = [&](std::size_t index) { return runs_[index].data() - runs_[index - 1].data(); };
    std::size_t end = first + 1;
    while (end < runs_.size() && runs_[end].size() == runs_[first].size() && gap_before(end) == gap_before(first + 1) &&
           gap_before(end) > std::ssize(runs_[first]))
      ++end;
    return end - first >= fewest ? end - first : 1;
  }

  void copy(exec::Schedule& schedule, bool inward) const {
    std::byte* packed = data_;
    for (std::size_t first = 0; first < runs_.size();) {
      const std::span<std::byte> run = runs_[first];
      const std::size_t slabs = slabs_from(first);
      const auto pitch = static_cast<std::size_t>(slabs > 1 ? runs_[first + 1].data() - run.data() : 0);
      const std::size_t packed_pitch = slabs > 1 ? run.size() : 0;
      schedule.add(inward ? exec::Copy{packed, run.data(), run.size(), slabs, packed_pitch, pitch}
                          : exec::Copy{run.data(), packed, run.size(), slabs, pitch, packed_pitch});
      packed += slabs * run.size();
      first += slabs;
    }
  }

  std::byte* data_;
  std::size_t bytes_ = 0;
  std::vector<std::size_t> offsets_;
  std::vector<std::span<std::byte>> runs_;
};

}  // namespace peerheap::ops::internode
