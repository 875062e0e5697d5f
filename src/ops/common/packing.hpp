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
  void copy(exec::Schedule& schedule, bool inward) const {
    for (std::byte* packed = data_; const std::span<std::byte> run : runs_) {
      schedule.add(inward ? exec::Copy{packed, run.data(), run.size()} : exec::Copy{run.data(), packed, run.size()});
      packed += run.size();
    }
  }

  std::byte* data_;
  std::size_t bytes_ = 0;
  std::vector<std::size_t> offsets_;
  std::vector<std::span<std::byte>> runs_;
};

}  // namespace peerheap::ops::internode
