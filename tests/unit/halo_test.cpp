// The parts of a halo plan that need no ranks.
#include <gmock/gmock.h>

#include <random>

#include "base/sizes.hpp"
#include "ops/halo/tables.hpp"

namespace peerheap::ops {
namespace {

TEST(Divisor, DividesLikeTheProcessor) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 20'000; ++round) {
    const auto value =
        static_cast<std::uint32_t>(round < 100 ? round + 1 : (random() >> (1 + (round % 31))) | 1U << (round % 31));
    for (const std::uint32_t number :
         {0U, value - 1, value, 0x7FFFFFFFU, 0x7FFFFFFFU / value * value, static_cast<std::uint32_t>(random() >> 1)}) {
      std::uint32_t quotient = number;
      const std::uint32_t remainder = kernel::Divisor::of(value).split(quotient);
      ASSERT_EQ(std::pair(quotient, remainder), std::pair(number / value, number % value)) << number << " / " << value;
    }
  }
}

struct Planned {
  Planned(const FieldLayout& field, const std::vector<HaloAxis>& axes, Link link, bool corners = false)
      : grid(std::vector(8, HaloRequest{{field}, axes, {.corners = corners}}.checked(8))),
        buffer_layout(grid, 0, link, 32),
        tables(grid, bootstrap::RankMap::of_one_machine(grid.ranks(), 0), buffer_layout, {grid.request(0).fields}) {}

  [[nodiscard]] double payload_share() const {
    return static_cast<double>(buffer_layout.face_bytes) / static_cast<double>(buffer_layout.bytes_sent);
  }

  HaloGrid grid;
  BufferLayout buffer_layout;
  HaloTables tables;
};

TEST(HaloBufferLayout, SendsMostlyPayloadInLittleRoom) {
  constexpr HaloAxis split{8, 1, Boundary::periodic};
  for (const Link link : {Link::same_gpu, Link::nvlink, Link::pcie, Link::pinned}) {
    for (const auto& axes : {std::vector<HaloAxis>{{}, split, {}}, std::vector<HaloAxis>{{}, {}, split}}) {
      for (const Lengths& strides : {Lengths{}, Lengths{1, 64UL * 202, 64}}) {
        const Planned small({DataType::float16, {64, 202, 202}, strides}, axes, link);
        EXPECT_EQ(small.buffer_layout.algorithm, Algorithm::push);
        EXPECT_GT(small.payload_share(), 0.66);
        EXPECT_LE(small.buffer_layout.shared_bytes(), 4 * small.buffer_layout.face_bytes);
      }
    }
    const Planned large({DataType::float16, {3, 4 * mib}}, {split, {}}, link);
    EXPECT_EQ(large.buffer_layout.algorithm, Algorithm::one_shot);
    EXPECT_GT(large.payload_share(), 0.999);
    EXPECT_LE(large.buffer_layout.shared_bytes(), (2 * large.buffer_layout.face_bytes) + (2 * kib));
    EXPECT_EQ(std::pair(large.buffer_layout.blocks, large.tables.faces.size()), std::pair(32UL, 32UL));
  }
}

TEST(HaloTables, KnowTheWidestUnitThatFitsAllFaces) {
  const auto unit = [](const FieldLayout& field, const std::vector<HaloAxis>& axes) {
    return Planned(field, axes, Link::nvlink).tables.unit();
  };
  constexpr HaloAxis split{8, 1, Boundary::zero};
  EXPECT_EQ(unit({DataType::float16, {4, 64}}, {split, {}}), 16);
  EXPECT_EQ(unit({DataType::float16, {4, 60}, {64, 1}}, {split, {}}), 8);  // by the rows' length
  EXPECT_EQ(unit({DataType::float16, {4, 64}, {66, 1}}, {split, {}}), 4);  // by where they start
  EXPECT_EQ(unit({DataType::float16, {4, 64}}, {{}, split}), 2);
  EXPECT_EQ(unit({DataType::byte, {4, 64}}, {split, {1, 1, Boundary::zero}}), 1);
}

TEST(HaloTables, GiveEachHostGroupOneTaskAndReachBeyond4GiB) {
  constexpr HaloAxis split{2, 1, Boundary::periodic};
  const Planned cube({DataType::float64, {1026, 1026, 1026}}, {split, split, split}, Link::nvlink, /*corners=*/true);
  EXPECT_EQ(cube.buffer_layout.faces.size(), 26);
  EXPECT_LE(std::ranges::count_if(cube.tables.faces, [](const auto& task) { return task.end - task.begin > 8 * kib; }),
            32);
  const auto last_corner = std::ranges::max(cube.tables.faces, {}, [](const auto& task) { return task.halo.origin; });
  EXPECT_EQ(last_corner.halo.origin, ((1026UL * 1026 * 1026) - 1) * sizeof(double));

  const auto& column = *std::ranges::find(cube.tables.faces, std::pair(8U, 1U), [](const auto& task) {
    return std::pair(task.halo.run.value, unsigned{task.halo.depth});
  });
  EXPECT_EQ(kernel::Cells(nullptr, column.halo, cube.tables.levels.data()).offset((8 * mib) - 8),
            ((1023UL * 1026) + 1023) * 1026 * sizeof(double));
}

}  // namespace
}  // namespace peerheap::ops
