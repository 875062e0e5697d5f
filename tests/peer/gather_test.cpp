// Gathering to one device, on fake machines.
#include <cstring>

#include "base/data_types.hpp"
#include "expect.hpp"
#include "peer/fake_driver.hpp"
#include "peer/gathers.hpp"
#include "peer/routes.hpp"

namespace peerheap::test {
namespace {

using peer::Reach;
using support::Bytes;
using Carriers = std::map<int, std::optional<int>>;

class ToOneDevice : public testing::Test {
 protected:
  ToOneDevice() {
    program.streams = {reinterpret_cast<CUstream_st*>(this), {}, reinterpret_cast<CUstream_st*>(&hardware)};
  }

  /// The allocators take turns.
  std::byte* allocate(int device, std::size_t bytes) {
    if (device == cpu_device) return hardware.reserve(bytes);
    if (++allocations % 3 == 0) return hardware.malloc(device, bytes);
    if (allocations % 3 == 1) return hardware.from_pool(hardware.new_pool(device), bytes);
    std::byte* segment = hardware.map(hardware.reserve(bytes), device, bytes / 2);
    hardware.map(segment + (bytes / 2), device, bytes - (bytes / 2));
    return segment;
  }

  void touch(int device, const std::byte* data, std::size_t bytes, bool writes) {
    if (device == cpu_device) return;
    CUstream_st* stream =
        device < std::ssize(program.streams) ? program.streams[static_cast<std::size_t>(device)].cuda() : nullptr;
    hardware.touch({device, stream}, data, bytes, writes);
  }

  Carriers carriers(const std::set<int>& sources, int target) {
    return choose_carriers(driver, stand_in.machine.access, sources, target);
  }

  ConstMatrixRef input(int device, std::size_t rows, std::size_t columns, DataType type = DataType::float32) {
    return {allocate(device, rows * columns * 8), device, type, rows, columns};
  }

  MatrixRef output(int device, std::size_t rows, std::size_t columns, DataType type = DataType::float32) {
    return {allocate(device, rows * columns * 8), device, type, rows, columns};
  }

  FakeHardware hardware{6, Reach::atomics};
  FakeDriver driver{hardware, {0, 1, 2, 3, 4, 5}};
  StandIn stand_in{driver};
  int allocations = 0;
  Program program{[this](int device, std::size_t bytes) { return allocate(device, bytes); },
                  [this](int device, std::byte* data, const Bytes& values) {
                    touch(device, data, values.size(), true);
                    std::ranges::copy(values, data);
                  },
                  [this](int device, const std::byte* data, std::size_t bytes) {
                    touch(device, data, bytes, false);
                    return Bytes(data, data + bytes);
                  },
                  {}};
};

TEST_F(ToOneDevice, GathersAnyShapeAndTypeWithNoWaitOnTheHost) {
  std::vector<DataType> types = basic_types();
  types.push_back(DataType::byte);
  for (const DataType type : types) {
    check_gathers(program, {{1, 2, 0, 1, 3}, 2, type});
    check_gathers(program, {{1, 0}, 0, type, 2, 7, 2});
  }
  check_gathers(program, {{0, 1}, 2, DataType::float16, 5, 2501, 3});  // a row is longer than a tile
  check_gathers(program, {{0, 1}, 2, DataType::float32, 70, 163, 1});  // a tile starts inside a row
  check_gathers(program, {{0, 1}, 2, DataType::float32, 0, 4});
  check_gathers(program, {{0, 1}, 2, DataType::float32, 4, 0});
  EXPECT_EQ(hardware.host_waits, 0);
  EXPECT_EQ(hardware.pinned_bytes, 0);
  EXPECT_THAT(hardware.started, testing::ElementsAre(0, 1, 2, 3));
}

TEST_F(ToOneDevice, TakesSourcesAndATargetOnTheCpu) {
  check_gathers(program, {{cpu_device, 1, cpu_device, 0}, 0});
  check_gathers(program, {{cpu_device, cpu_device}, cpu_device});
  EXPECT_EQ(hardware.host_waits, 0);
  check_gathers(program, {{2, cpu_device, 1, 2}, cpu_device});
}

TEST_F(ToOneDevice, SendsManySmallArraysInOneLaunchASource) {
  std::vector<ConstMatrixRef> inputs(800);
  for (int i = 0; auto& each : inputs) each = input(1 + (i++ % 2), 1, 4);
  (void)carriers({1, 2}, 0);
  hardware.launches.clear();
  merge_pooled_embeddings(inputs, 1, output(0, 1, 3200));
  EXPECT_EQ(hardware.launches, (std::map<int, int>{{1, 1}, {2, 1}}));
  check_gathers(program, {std::vector(600, 1), 0, DataType::float32, 1, 3});
}

TEST_F(ToOneDevice, GoesThroughLinkedNeighboursAndSharesThemOut) {
  for (const int far : {3, 4, 5}) hardware.link(0, far, Reach::none);
  hardware.link(5, 2, Reach::none);
  EXPECT_EQ(carriers({0, 1, 3, 4, 5}, 0), (Carriers{{0, 0}, {1, 1}, {3, 1}, {4, 2}, {5, 1}}));
  check_gathers(program, {{3, 4, 5, 1, 0, 3}, 0});
  EXPECT_EQ(hardware.pinned_bytes, 0);
  EXPECT_EQ(hardware.host_waits, 0);
}

TEST_F(ToOneDevice, PrefersTwoNvlinksToOnePcieLink) {
  hardware.link(0, 3, Reach::plain);
  for (const int other : {0, 1, 2, 3, 5}) hardware.link(4, other, Reach::plain);
  EXPECT_EQ(carriers({3, 4}, 0), (Carriers{{3, 1}, {4, 4}}));
}

TEST_F(ToOneDevice, LetsTheTargetReadWhereWritesAreLost) {
  hardware.loses_writes = {{1, 0}};
  EXPECT_EQ(carriers({1, 2}, 0), (Carriers{{1, 0}, {2, 2}}));
  check_gathers(program, {{2, 1, 0, 1}, 0});
}

TEST_F(ToOneDevice, StagesThroughTheHostWithoutAnyLink) {
  for (auto& [pair, reach] : hardware.reach) reach = pair.first + pair.second == 1 ? Reach::plain : Reach::none;
  EXPECT_EQ(carriers({1, 2}, 0), (Carriers{{1, 1}, {2, std::nullopt}}));
  for (const int target : {0, 3, 0}) check_gathers(program, {{2, 1, 3, 2, 0, 4}, target, DataType::float16, 3, 25});
  EXPECT_GT(hardware.pinned_bytes, 0);
  EXPECT_EQ(hardware.host_waits, 0);
}

TEST_F(ToOneDevice, KeepsBackToBackCallsOutOfEachOthersStaging) {
  for (auto& [pair, reach] : hardware.reach) reach = Reach::none;
  for (int call = 0; call < 6; ++call) {
    const std::array inputs{input(call, 2, 8)};
    const MatrixRef there = output((call + 2) % 6, 2, 8);
    call % 2 == 0 ? all_to_one_device(inputs, {&there, 1}) : sum_reduce_to_one(inputs, there);
  }
  EXPECT_EQ(hardware.pinned_bytes, 256);
}

TEST_F(ToOneDevice, RefusesBeforeItWritesAnything) {
  using Inputs = std::vector<ConstMatrixRef>;
  const ConstMatrixRef a = input(0, 2, 3);
  const MatrixRef whole = output(1, 2, 6);
  ConstMatrixRef freed{hardware.malloc(0, 24), 0, DataType::float32, 2, 3};
  hardware.free(static_cast<const std::byte*>(freed.data));
  const auto merge = [&](const Inputs& inputs, const std::string& phrase, std::size_t uncat = 2, int axis = 1) {
    expect_error<InvalidArgument>([&] { merge_pooled_embeddings(inputs, uncat, whole, axis); }, {phrase});
  };
  merge({}, "the list of inputs is empty");
  merge({a, input(0, 2, 3, DataType::int32)}, "input 1 is [2, 3] of int32, and the output is of float32");
  merge({a, a}, "input 0 is [2, 3] of float32, and uncat_dim_size is 3", 3);
  merge({a, a}, "cat_dim is 2", 2, 2);
  merge({a}, "must be 3 long on axis 1");
  merge({a, freed}, "input 1 has been freed");
  merge({a, {a.data, 6, a.type, 2, 3}}, "there is no GPU 6");
  merge({a, {a.data, 2, a.type, 2, 3}}, "input 1 is said to be on GPU 2, and is on GPU 0");
  merge({a, {a.data, 0, a.type, 2, 3, 100}}, "past the end of its allocation");
  merge({a, {a.data, 0, a.type, 2, 3, 2}}, "the rows of input 1 overlap");
  merge({a, {a.data, 0, a.type, SIZE_MAX, 3}}, "over the limit");
  merge({a, {whole.data, 1, a.type, 2, 3}}, "an output overlaps another array");
  expect_error<InvalidArgument>([&] { sum_reduce_to_one(Inputs{a, input(0, 3, 2)}, output(1, 2, 3)); },
                                {"input 1 is [3, 2]"});
  expect_error<InvalidArgument>(
      [&] { sum_reduce_to_one(Inputs{input(0, 1, 1, DataType::byte)}, output(1, 1, 1, DataType::byte)); },
      {"must be float16"});
  expect_error<InvalidArgument>([&] { all_to_one_device(Inputs{a, a}, std::array{output(1, 2, 3), output(2, 2, 3)}); },
                                {"output 1 is not on the device"});
  expect_error<InvalidArgument>([&] { all_to_one_device(Inputs{a, a}, std::array{output(1, 2, 3)}); },
                                {"2 inputs and 1 outputs"});
  hardware.capturing = true;
  merge({a, a}, "a graph can capture it only if all its arrays are on one GPU");
  EXPECT_TRUE(hardware.launches.empty());
}

}  // namespace
}  // namespace peerheap::test
