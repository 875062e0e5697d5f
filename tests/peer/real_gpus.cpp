#include "peer/real_gpus.hpp"

#include <cstring>
#include <ranges>
#include <thread>

#include "base/sizes.hpp"
#include "exec/cuda/driver.hpp"
#include "exec/cuda/gpu.hpp"
#include "peer/machine.hpp"

namespace peerheap::test {
namespace {

using exec::check;
using exec::driver;
using support::Bytes;

constexpr const char* testing_call = "a test's CUDA call";

CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace

RealGpus::~RealGpus() {  // NOLINT(bugprone-exception-escape): the driver has been loaded
  for (int gpu = 0; gpu < exec::gpu_count() && !clean_ups_.empty(); ++gpu) {
    const exec::GpuScope scope(gpu);
    cudaDeviceSynchronize();
  }
  for (const auto& [at, device] : mapped_) driver().cuMemUnmap(address_of(at), page);
  for (const auto& clean_up : std::views::reverse(clean_ups_)) clean_up();
}

std::byte* RealGpus::reserve(std::size_t bytes) {
  CUdeviceptr first = 0;
  check(driver().cuMemAddressReserve(&first, bytes, page, 0, 0), testing_call);
  clean_ups_.emplace_back([=] { driver().cuMemAddressFree(first, bytes); });
  return reinterpret_cast<std::byte*>(first);
}

void RealGpus::map_page(std::byte* at, int device) {
  if (!mapped_.emplace(at, device).second) check(driver().cuMemUnmap(address_of(at), page), testing_call);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {device == cpu_device ? CU_MEM_LOCATION_TYPE_HOST_NUMA : CU_MEM_LOCATION_TYPE_DEVICE,
                         std::max(device, 0)};
  CUmemGenericAllocationHandle handle{};
  check(driver().cuMemCreate(&handle, page, &properties, 0), testing_call);
  check(driver().cuMemMap(address_of(at), page, 0, handle, 0), testing_call);
  driver().cuMemRelease(handle);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().cuMemSetAccess(address_of(at), page, &access, 1), testing_call);
}

std::byte* RealGpus::allocate(Allocator allocator, int device, std::size_t bytes) {
  const exec::GpuScope scope(std::max(device, 0));
  void* data = nullptr;
  if (allocator == Allocator::virtual_memory) {
    std::byte* first = reserve(round_up(bytes, page));
    for (std::size_t at = 0; at < bytes; at += page) map_page(first + at, device);
    return first;
  }
  if (allocator == Allocator::malloc) {
    check(cudaMalloc(&data, bytes), testing_call);
  } else {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {device == cpu_device ? cudaMemLocationTypeHostNuma : cudaMemLocationTypeDevice,
                           std::max(device, 0)};
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties), testing_call);
    last_pool = pool;
    clean_ups_.emplace_back([pool] { cudaMemPoolDestroy(pool); });
    check(cudaMallocFromPoolAsync(&data, bytes, pool, nullptr), testing_call);
    check(cudaStreamSynchronize(nullptr), testing_call);
  }
  clean_ups_.emplace_back([data] { cudaFree(data); });
  return static_cast<std::byte*>(data);
}

Bytes RealGpus::read_by_kernel(int gpu, const std::byte* data, std::size_t bytes) {
  peer::Driver& real = peer::Machine::current().driver;
  const auto room = real.allocate(cpu_device, gpu, bytes);
  real.copy_by_kernel({gpu, nullptr}, std::array{exec::Copy{room.get(), data, bytes}});
  real.synchronize({gpu, nullptr});
  return {room.get(), room.get() + bytes};
}

Program RealGpus::program(const std::vector<int>& physical,
                          const std::function<void(int, std::byte*, std::size_t)>& on_allocate) {
  Program made;
  for (const int gpu : physical) {
    const exec::GpuScope scope(gpu);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), testing_call);
    clean_ups_.emplace_back([stream] { cudaStreamDestroy(stream); });
    made.streams.emplace_back(stream);
  }
  const auto on_host = [this](std::size_t bytes) {
    const auto held = std::make_shared<Bytes>(bytes);
    clean_ups_.emplace_back([held] {});
    return held->data();
  };
  const auto stream_of = [streams = made.streams](int device) {
    return streams.at(static_cast<std::size_t>(device)).cuda();
  };
  made.allocate = [=, this](int device, std::size_t bytes) {
    if (device == cpu_device) return on_host(bytes);
    // The other two are slow to make, so only some arrays come from them.
    const Allocator allocator = ++allocations_ < 60 ? allocators.at(allocations_ % 3) : Allocator::malloc;
    std::byte* data = allocate(allocator, physical.at(static_cast<std::size_t>(device)), bytes);
    if (on_allocate) on_allocate(device, data, bytes);
    return data;
  };
  made.write = [=](int device, std::byte* data, const Bytes& values) {
    if (device == cpu_device) return (void)std::ranges::copy(values, data);
    check(cudaLaunchHostFunc(
              stream_of(device), [](void*) { std::this_thread::sleep_for(std::chrono::microseconds(200)); }, nullptr),
          testing_call);
    check(cudaMemcpyAsync(data, values.data(), values.size(), cudaMemcpyDefault, stream_of(device)), testing_call);
  };
  made.read = [=](int device, const std::byte* data, std::size_t bytes) {
    if (device == cpu_device) return Bytes(data, data + bytes);
    Bytes values(bytes);
    check(cudaMemcpyAsync(values.data(), data, bytes, cudaMemcpyDefault, stream_of(device)), testing_call);
    check(cudaStreamSynchronize(stream_of(device)), testing_call);
    return values;
  };
  return made;
}

}  // namespace peerheap::test
