#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace peerheap::heap {

/// Hands out ranges of numbers, best fit first. The same calls give the same answers on every rank.
class OffsetAllocator {
 public:
  /// Adds a range, new or handed out before, and joins it with free neighbours.
  void release(std::size_t offset, std::size_t size);

  std::optional<std::size_t> take(std::size_t size);

  /// Removes the range if it is exactly one free range, and says whether it was.
  bool take_whole(std::size_t offset, std::size_t size);

 private:
  void insert(std::size_t offset, std::size_t size);

  std::map<std::size_t, std::size_t> size_by_offset_;
  std::set<std::pair<std::size_t, std::size_t>> by_size_;  // size and offset
};

}  // namespace peerheap::heap
