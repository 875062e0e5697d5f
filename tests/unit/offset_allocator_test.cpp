#include "memory/heap/offset_allocator.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace peerheap::heap {
namespace {

TEST(OffsetAllocator, TakesTheBestFitAndJoinsOnlyRangesThatTouch) {
  OffsetAllocator ranges;
  ranges.release(0, 100);
  ranges.release(101, 30);
  EXPECT_EQ(ranges.take(101), std::nullopt);
  EXPECT_EQ(ranges.take(20), 101);
  EXPECT_FALSE(ranges.take_whole(101, 30));
  ranges.release(101, 20);
  EXPECT_TRUE(ranges.take_whole(101, 30));
  EXPECT_EQ(ranges.take(20), 0);
}

TEST(OffsetAllocator, AgreesWithABitmap) {
  constexpr std::size_t total = 500;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  OffsetAllocator ranges;
  ranges.release(0, total);
  std::vector<int> used(total);
  std::vector<std::pair<std::size_t, std::size_t>> live;
  for (int step = 0; step < 5000; ++step) {
    if (!live.empty() && random() % 2 == 0) {
      std::swap(live[random() % live.size()], live.back());
      ranges.release(live.back().first, live.back().second);
      std::fill_n(&used[live.back().first], live.back().second, 0);
      live.pop_back();
      continue;
    }
    const std::size_t size = 1 + (random() % 60);
    const auto offset = ranges.take(size);
    ASSERT_EQ(offset.has_value(), std::search_n(used.begin(), used.end(), size, 0) != used.end());
    if (!offset) continue;
    for (std::size_t i = *offset; i < *offset + size; ++i) ASSERT_EQ(used.at(i)++, 0);
    live.emplace_back(*offset, size);
  }
}

}  // namespace
}  // namespace peerheap::heap
