#include "memory/heap/offset_allocator.hpp"

namespace peerheap::heap {

void OffsetAllocator::release(std::size_t offset, std::size_t size) {
  if (const auto after = size_by_offset_.find(offset + size); after != size_by_offset_.end()) {
    size += after->second;
    take_whole(after->first, after->second);
  }
  if (const auto after = size_by_offset_.lower_bound(offset); after != size_by_offset_.begin()) {
    if (const auto [before, before_size] = *std::prev(after); before + before_size == offset) {
      take_whole(before, before_size);
      offset = before;
      size += before_size;
    }
  }
  insert(offset, size);
}

std::optional<std::size_t> OffsetAllocator::take(std::size_t size) {
  const auto best = by_size_.lower_bound({size, 0});
  if (best == by_size_.end()) return std::nullopt;
  const auto [room, offset] = *best;
  take_whole(offset, room);
  if (room > size) insert(offset + size, room - size);
  return offset;
}

bool OffsetAllocator::take_whole(std::size_t offset, std::size_t size) {
  if (by_size_.erase({size, offset}) == 0) return false;
  size_by_offset_.erase(offset);
  return true;
}

void OffsetAllocator::insert(std::size_t offset, std::size_t size) {
  size_by_offset_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

}  // namespace peerheap::heap
