// Peer access, links and gathers on real GPUs: what one allows, and what needs several.
#include <barrier>
#include <cstring>
#include <numeric>
#include <thread>

#include "exec/cuda/driver.hpp"
#include "exec/cuda/gpu.hpp"
#include "expect.hpp"
#include "peer/disguised_driver.hpp"
#include "peer/fake_driver.hpp"
#include "peer/real_gpus.hpp"
#include "peerheap/peerheap.hpp"
#include "runtime/context.hpp"
#include "support/cuda_check.hpp"
#include "support/processor.hpp"

namespace peerheap::test {
namespace {

using peer::Reach;
using support::Bytes;
using support::check_cuda;
using testing::Each;
using Kind = peer::Mapping::Kind;
constexpr std::size_t page = RealGpus::page;

class OneGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (exec::gpu_count() == 0) GTEST_SKIP() << exec::why_no_gpu();
  }

  RealGpus gpus;
};

class SeveralGpus : public OneGpu {
 protected:
  void SetUp() override {
    if (exec::gpu_count() < 2) GTEST_SKIP() << "it needs two GPUs, and this machine has " << exec::gpu_count();
  }
};

/// A collective of each kind, a halo and a large message, all on ordinary memory.
void use_everything(Communicator& comm, support::Processor& processor, const std::function<void()>& meet) {
  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  const auto ranks = static_cast<std::size_t>(comm.size());
  constexpr std::size_t count = 100'000;
  const auto array = [&](std::size_t size) {
    return std::span(reinterpret_cast<int*>(processor.allocate(size * sizeof(int))), size);
  };
  const auto [x, y, whole, field] = std::array{array(count), array(count), array(count * ranks), array(4)};
  processor.write(x.data(), std::vector(count, comm.rank()));
  processor.write(field.data(), std::vector(4, comm.rank()));
  Halo halo(comm, {{.type = DataType::int32, .shape = {4}}},
            {{.ranks = comm.size(), .width = 1, .boundary = Boundary::periodic}});
  connect(comm, next);
  connect(comm, previous);
  meet();

  const StreamRef stream = processor.stream();
  halo.exchange(field, stream);
  batch(comm, {Send{x, next}, Recv{y, previous}}, stream).wait(stream);
  all_gather(comm, x, whole, stream);
  reduce_scatter(comm, whole, x, stream);
  all_reduce(comm, x, x, stream, {.op = ReduceOp::max});
  comm.synchronize(stream);
  EXPECT_THAT(processor.read(field.data(), 4), testing::ElementsAre(previous, comm.rank(), comm.rank(), next));
  EXPECT_THAT(processor.read(y.data(), count), Each(previous));
  EXPECT_THAT(processor.read(x.data(), count), Each((comm.size() - 1) * comm.size()));
  meet();
}

void on_thread_ranks(int size,
                     const std::function<void(const ThreadRanks&, int, const std::function<void()>& meet)>& body) {
  const ThreadRanks ranks(size);
  std::barrier meeting(size);
  std::vector<std::jthread> threads(static_cast<std::size_t>(size));
  for (int rank = 0; auto& thread : threads) {
    thread = std::jthread([&, own = rank++] {
      EXPECT_NO_THROW(body(ranks, own, [&] { meeting.arrive_and_wait(); }));
      meeting.arrive_and_drop();
    });
  }
}

TEST_F(OneGpu, TellsTheAllocatorsApart) {
  peer::Driver& driver = peer::Machine::current().driver;
  for (const auto& [allocator, kind] :
       {std::pair(Allocator::malloc, Kind::allocation), std::pair(Allocator::pool, Kind::pooled),
        std::pair(Allocator::virtual_memory, Kind::virtual_memory)}) {
    const std::byte* data = gpus.allocate(allocator, 0, 3 * page);
    const peer::Mapping mapping = driver.mapping_at(data + page + 5);
    EXPECT_EQ(std::pair(mapping.kind, mapping.gpu), std::pair(kind, 0));
    EXPECT_EQ(mapping.begin + mapping.bytes, data + ((kind == Kind::virtual_memory ? 2 : 3) * page));
    EXPECT_TRUE(enable_peer_access(0, data + 1, (3 * page) - 1));
  }
  void* managed = nullptr;
  check_cuda(cudaMallocManaged(&managed, 100));
  EXPECT_EQ(driver.mapping_at(managed).kind, Kind::everywhere);
  check_cuda(cudaFree(managed));
  EXPECT_EQ(driver.mapping_at(driver.allocate(cpu_device, 0, 100).get()).kind, Kind::everywhere);
  EXPECT_EQ(driver.mapping_at(&managed).kind, Kind::unknown);
}

TEST_F(OneGpu, RefusesMemoryThatHasBeenFreedOrNeverMapped) {
  void* freed = nullptr;
  check_cuda(cudaMalloc(&freed, 64 * page));
  check_cuda(cudaFree(freed));
  expect_error<InvalidArgument>([&] { (void)enable_peer_access(0, freed, 1); }, {"has been freed"});
  std::byte* segment = gpus.reserve(2 * page);
  gpus.map_page(segment, 0);
  expect_error<InvalidArgument>([&] { (void)enable_peer_access(0, segment, page + 7); }, {"runs 7 bytes past the end"});
  expect_error<InvalidArgument>([] { (void)enable_peer_access(exec::gpu_count(), 0); }, {"there is no GPU"});
}

TEST_F(OneGpu, IsGrantedASegmentOnTheHostThatGrowsAndIsRemapped) {
  peer::Driver& driver = peer::Machine::current().driver;
  const exec::GpuScope scope(0);
  std::byte* segment = gpus.reserve(3 * page);
  std::size_t mapped = 0;
  for (const std::size_t index : {0U, 1U, 2U, 1U}) {
    std::byte* fresh = segment + (index * page);
    gpus.map_page(fresh, cpu_device);
    mapped = std::max(mapped, (index + 1) * page);
    std::memset(segment, static_cast<int>(index + 1), mapped);
    EXPECT_EQ(driver.mapping_at(fresh).kind, Kind::virtual_memory);
    EXPECT_FALSE(driver.is_granted(0, driver.mapping_at(fresh)));
    ASSERT_TRUE(enable_peer_access(0, segment + 3, mapped - 3));
    ASSERT_TRUE(driver.is_granted(0, driver.mapping_at(fresh)));
    EXPECT_TRUE(RealGpus::read_by_kernel(0, segment, mapped) == Bytes(mapped, static_cast<std::byte>(index + 1)));
  }
}

TEST_F(OneGpu, IsGrantedAPoolOnTheHost) {
  peer::Driver& driver = peer::Machine::current().driver;
  std::byte* data = gpus.allocate(Allocator::pool, cpu_device, 1000);
  std::memset(data, 7, 1000);
  // CUDA does not tell from such an address which pool it belongs to.
  const peer::Mapping pool{.kind = Kind::pooled, .pool = gpus.last_pool};
  EXPECT_FALSE(driver.is_granted(0, pool));
  driver.grant(0, pool);
  ASSERT_TRUE(driver.is_granted(0, pool));
  EXPECT_THAT(RealGpus::read_by_kernel(0, data, 1000), Each(std::byte{7}));
}

TEST_F(OneGpu, IsNotMadeCurrentByPeerAccessOrAGather) {
  const ConstMatrixRef input{gpus.allocate(Allocator::virtual_memory, 0, 64), 0, DataType::float32, 1, 16};
  const MatrixRef output{gpus.allocate(Allocator::pool, 0, 64), 0, DataType::float32, 1, 16};
  std::jthread([&] {
    EXPECT_TRUE(enable_peer_access(0, 0) && enable_peer_access(0, input.data, 64));
    all_to_one_device({&input, 1}, {&output, 1});
    std::array<float, 16> values{};
    sum_reduce_to_one({&input, 1}, {values.data(), cpu_device, DataType::float32, 1, 16});
    CUcontext current = nullptr;
    exec::driver().cuCtxGetCurrent(&current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

TEST_F(OneGpu, GathersWithItselfAndTheCpu) {
  const Program program = gpus.program({0});
  check_gathers(program, {{0, 0, 0}, 0, DataType::bfloat16, 130, 30'000});
  check_gathers(program, {{0, cpu_device, 0}, 0, DataType::float16, 70, 163, 1});
  check_gathers(program, {{0, cpu_device, 0}, cpu_device, DataType::float64});
  check_gathers(program, {{0, 0}, 0, DataType::byte, 5, 2501, 3});
  check_gathers(program, {std::vector(230, 0), 0, DataType::float32, 4, 6, 2});
}

TEST_F(OneGpu, ReplaysAGatherInAGraph) {
  const auto processor = support::Processor::make(0);
  std::byte* data = processor->allocate(3 * sizeof(float));
  const std::array<ConstMatrixRef, 2> inputs{
      {{data, 0, DataType::float32, 1, 1}, {data + 4, 0, DataType::float32, 1, 1}}};
  const std::array streams{processor->stream()};
  const support::Work replay =
      processor->capture([&] { sum_reduce_to_one(inputs, {data + 8, 0, DataType::float32, 1, 1}, streams); });
  for (const float value : {1.0F, 5.0F}) {
    processor->write(data, std::vector{value, 2.0F});
    replay();
    EXPECT_EQ(processor->read(reinterpret_cast<float*>(data), 3).back(), value + 2);
  }
}

TEST_F(OneGpu, StandsForSeveralWithEveryKindOfRoute) {
  // 1 reaches the target, the target reaches 2, 3 is linked to 1 alone, and 4 to none.
  const std::set<Pair> links{{1, 0}, {0, 2}, {1, 3}};
  DisguisedDriver driver(5,
                         [&](int gpu, int other) { return links.contains({gpu, other}) ? Reach::plain : Reach::none; });
  const StandIn stand_in(driver);
  const Program program = gpus.program(
      std::vector(5, 0), [&](int gpu, std::byte* data, std::size_t bytes) { driver.claim(gpu, data, bytes); });
  check_gathers(program, {{4, 3, 2, 1, 0, 4}, 0});
  check_gathers(program, {{1, 4, 0, 3, 4, 2}, 0, DataType::float32, 300, 1001, 3});
}

using Disguise = std::function<void(DisguisedDriver&, int rank)>;
using RankTest = std::function<void(Communicator&, const std::function<void()>& meet)>;

/// Four ranks that seem to have a GPU each. Gives the warnings about links.
std::vector<std::string> on_four_gpus(const DisguisedDriver::Links& links, const Disguise& disguise,
                                      const RankTest& test) {
  std::vector<std::string> warnings;  // only rank 0 gets these
  on_thread_ranks(4, [&](const ThreadRanks& ranks, int rank, const std::function<void()>& meet) {
    const auto driver = DisguisedDriver::of_rank(rank, 4, links);
    if (disguise) disguise(*driver, rank);
    const StandIn stand_in(*driver);
    const auto note = [&](const std::string& warning) {
      if (warning.starts_with("all ranks")) warnings.push_back(warning);
    };
    Communicator comm =
        Communicator::from_threads(ranks, rank, {.timeout = std::chrono::seconds(20), .gpu = 0, .on_warning = note});
    test(comm, meet);
  });
  return warnings;
}

Reach all_nvlink(int /*rank*/, int /*other*/) { return Reach::atomics; }
Link link_of(const Communicator& comm) { return detail::context_of(comm).topology().link; }

void expect_fall_to_pinned(const DisguisedDriver::Links& links, const Disguise& disguise, const std::string& why,
                           const std::string& remedy) {
  const auto warnings = on_four_gpus(links, disguise, [&](Communicator& comm, const auto& meet) {
    EXPECT_EQ(comm.memory(), Memory::pinned);
    expect_error<InvalidArgument>([&] { (void)comm.allocate<int>(1); }, {why, remedy, "PEERHEAP_MEMORY=pinned"});
    use_everything(comm, *support::Processor::make(0), meet);
  });
  EXPECT_THAT(warnings, testing::ElementsAre(testing::AllOf(testing::HasSubstr(why), testing::HasSubstr(remedy))));
}

TEST_F(OneGpu, MovesAllRanksToPinnedMemoryIfOneLosesWrites) {
  expect_fall_to_pinned(
      all_nvlink, [](DisguisedDriver& driver, int rank) { driver.loses_writes = rank == 2; }, "writes from rank 2",
      "IOMMU");
}

TEST_F(OneGpu, MovesAllRanksToPinnedMemoryIfALinkIsMissing) {
  expect_fall_to_pinned([](int rank, int other) { return rank == 3 && other == 1 ? Reach::none : Reach::plain; }, {},
                        "no peer access from rank 3", "peerheap info");
}

TEST_F(OneGpu, SaysThatAPeerIsHiddenAndWhichFlagShowsIt) {
  expect_fall_to_pinned(
      all_nvlink, [](DisguisedDriver& driver, int /*rank*/) { driver.hides_peers = driver.refuses_to_map = true; },
      "is hidden from it", "--gres-flags=allow-task-sharing");
}

TEST_F(OneGpu, GivesASplitOrAShrinkTheLinkOfItsOwnRanks) {
  for (const Reach between_pairs : {Reach::plain, Reach::none}) {
    const auto links = [=](int rank, int other) { return rank / 2 == other / 2 ? Reach::atomics : between_pairs; };
    const Link worse = between_pairs == Reach::plain ? Link::pcie : Link::pinned;
    const auto warnings = on_four_gpus(links, {}, [&](Communicator& comm, const auto& meet) {
      const auto processor = support::Processor::make(0);
      Communicator pair = comm.split(comm.rank() / 2).value();
      Communicator internode = comm.split(comm.rank() % 2).value();
      EXPECT_EQ(std::tuple(link_of(comm), link_of(pair), link_of(internode)), std::tuple(worse, Link::nvlink, worse));
      EXPECT_EQ(std::pair(pair.memory(), internode.memory()), std::pair(Memory::cuda, comm.memory()));
      EXPECT_EQ(detail::context_of(pair).topology().block_budget, (exec::describe_gpu(0).multiprocessors - 4) / 4);
      EXPECT_EQ(pair.allocate<int>(7).size(), 7);
      use_everything(pair, *processor, meet);
      use_everything(internode, *processor, meet);
      if (comm.rank() < 2) {
        EXPECT_EQ(link_of(comm.shrink()), Link::nvlink);
      }
      comm.close();
      meet();
    });
    EXPECT_EQ(warnings.size(), between_pairs == Reach::none ? 1 : 0);
  }
}

TEST_F(OneGpu, MarksTheHeapForNetworkCardsIfItCan) {
  Communicator comm = Communicator::from_threads(ThreadRanks(1), 0, {.memory = Memory::cuda});
  const auto buffer = comm.allocate<int>(1);
  const exec::Driver& driver = exec::driver();
  const auto is_capable = [&](CUdeviceptr address) {
    CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
    int capable = 0;
    void* answer = &capable;
    exec::check(driver.cuPointerGetAttributes(1, &wanted, &answer, address), "attributes");
    return capable != 0;
  };

  // The flag is only a request, so this first makes memory as NCCL does.
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  properties.allocFlags.gpuDirectRDMACapable = 1;
  constexpr std::size_t bytes = std::size_t{2} << 20;
  CUmemGenericAllocationHandle handle{};
  CUdeviceptr plain = 0;
  if (driver.cuMemCreate(&handle, bytes, &properties, 0) != CUDA_SUCCESS) GTEST_SKIP() << "this GPU refuses the flag";
  exec::check(driver.cuMemAddressReserve(&plain, bytes, 0, 0, 0), "reserve");
  exec::check(driver.cuMemMap(plain, bytes, 0, handle, 0), "map");
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  exec::check(driver.cuMemSetAccess(plain, bytes, &access, 1), "grant");
  const bool honoured = is_capable(plain);
  driver.cuMemUnmap(plain, bytes);
  driver.cuMemRelease(handle);
  driver.cuMemAddressFree(plain, bytes);
  if (!honoured) GTEST_SKIP() << "this machine has no GPUDirect RDMA";
  EXPECT_TRUE(is_capable(reinterpret_cast<CUdeviceptr>(buffer.data())));
}

TEST_F(OneGpu, IsNotMadeCurrentByAskingAboutARequestOrDroppingIt) {
  Communicator comm = Communicator::from_threads(ThreadRanks(1), 0, {.memory = Memory::cuda});
  const auto values = comm.allocate<int>(2);
  auto event = std::make_unique<exec::Event>();
  Request request = batch(comm, {Send{values.slice(0, 1), 0}, Recv{values.slice(1, 1), 0}});
  comm.synchronize();
  std::jthread([&] {
    EXPECT_TRUE(std::exchange(request, {}).done() && event->passed());
    event.reset();
    CUcontext current = nullptr;
    exec::driver().cuCtxGetCurrent(&current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

TEST_F(SeveralGpus, RefuseEachOthersStreams) {
  Communicator comm = Communicator::from_threads(ThreadRanks(1), 0, {.gpu = 0});
  const auto other = support::Processor::make(1);
  expect_error<InvalidArgument>([&] { barrier(comm, other->stream()); }, {"the stream is one of GPU 1"});
}

TEST_F(SeveralGpus, ReachEachOthersMemoryFromEveryAllocator) {
  for (int gpu = 0; gpu < exec::gpu_count(); ++gpu) {
    const int other = (gpu + 1) % exec::gpu_count();
    for (const Allocator allocator : allocators) {
      std::byte* data = gpus.allocate(allocator, other, 3 * page);
      const exec::GpuScope scope(other);
      check_cuda(cudaMemset(data, gpu + 1, 3 * page));
      check_cuda(cudaDeviceSynchronize());
      const bool reached = enable_peer_access(gpu, data, 3 * page);
      EXPECT_EQ(reached, enable_peer_access(gpu, other));
      int current = -1;
      check_cuda(cudaGetDevice(&current));
      EXPECT_EQ(current, other);
      EXPECT_TRUE(!reached ||
                  RealGpus::read_by_kernel(gpu, data, 3 * page) == Bytes(3 * page, static_cast<std::byte>(gpu + 1)));
    }
  }
}

TEST_F(SeveralGpus, GatherToEachOfThemAndTheCpu) {
  std::vector<int> all(static_cast<std::size_t>(exec::gpu_count()));
  std::iota(all.begin(), all.end(), 0);
  const Program program = gpus.program(all);
  for (int target = cpu_device; target < exec::gpu_count(); ++target)
    check_gathers(program, {all, target, DataType::float16, 64, 3001, 7});
}

TEST_F(SeveralGpus, ProbeTheirLinksAndCommunicate) {
  on_thread_ranks(exec::gpu_count(), [](const ThreadRanks& ranks, int rank, const std::function<void()>& meet) {
    Communicator comm = Communicator::from_threads(ranks, rank, {.timeout = std::chrono::seconds(60), .gpu = rank});
    EXPECT_NE(detail::context_of(comm).topology().link, Link::same_gpu);
    use_everything(comm, *support::Processor::make(rank), meet);
  });
}

}  // namespace
}  // namespace peerheap::test
