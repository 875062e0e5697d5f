#include <array>
#include <climits>

#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/driver.hpp"
#include "exec/cuda/gpu.hpp"
#include "exec/cuda/kernel_handles.hpp"
#include "exec/cuda/streams.hpp"
#include "peer/launches.hpp"

namespace peerheap::peer {
namespace {

using exec::CaptureExemption;
using exec::check;

constexpr const char* granting = "cannot grant peer access";
constexpr const char* moving = "cannot move data between devices";

struct Visit : exec::GpuVisit {
  explicit Visit(int gpu) : GpuVisit(exec::context_of(gpu)) {}
};

CUmemLocation location_of(int gpu) { return {CU_MEM_LOCATION_TYPE_DEVICE, gpu}; }
CUdeviceptr number_of(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

/// Only what cuMemMap has mapped has a handle. It is the sure test, and slower than CUDA's attributes.
bool has_handle(const void* address) {
  CUmemGenericAllocationHandle handle{};
  return exec::driver().cuMemRetainAllocationHandle(&handle, const_cast<void*>(address)) == CUDA_SUCCESS &&
         exec::driver().cuMemRelease(handle) == CUDA_SUCCESS;
}

template <class... Answers>
void examine(const void* address, std::array<CUpointer_attribute, sizeof...(Answers)> wanted, Answers&... answers) {
  std::array places{static_cast<void*>(&answers)...};
  check(exec::driver().cuPointerGetAttributes(wanted.size(), wanted.data(), places.data(), number_of(address)),
        "cannot examine an address");
}

Mapping if_it_holds(const Mapping& mapping, const void* address) {
  return number_of(address) - number_of(mapping.begin) < mapping.bytes ? mapping : Mapping{};
}

class CudaDriver final : public Driver {
 public:
  int gpu_count() override { return exec::gpu_count(); }
  std::string uuid(int gpu) override { return exec::uuid_of(gpu); }

  Reach reach(int gpu, int peer) override {
    const auto has = [&](cudaDeviceP2PAttr attribute) {
      int value = 0;
      check(cudaDeviceGetP2PAttribute(&value, attribute, gpu, peer), "cannot examine a link");
      return value != 0;
    };
    if (!has(cudaDevP2PAttrAccessSupported)) return Reach::none;
    return has(cudaDevP2PAttrNativeAtomicSupported) ? Reach::atomics : Reach::plain;
  }

  Mapping mapping_at(const void* address) override {
    unsigned type = 0;
    unsigned managed = 0;
    unsigned from_malloc = 0;
    Mapping whole;
    Mapping part;
    examine(
        address,
        {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
         CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
         CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
         CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE},
        type, managed, from_malloc, whole.gpu, whole.pool, whole.begin, whole.bytes, part.begin, part.bytes);
    if (type != CU_MEMORYTYPE_DEVICE) whole.gpu = cpu_device;
    if (type != 0) whole.kind = Mapping::Kind::everywhere;
    if (whole.pool != nullptr) {
      whole.kind = Mapping::Kind::pooled;
    } else if (type != CU_MEMORYTYPE_DEVICE) {
      if (has_handle(address)) whole.kind = Mapping::Kind::virtual_memory;
    } else if (managed == 0) {
      whole.kind = from_malloc != 0 ? Mapping::Kind::allocation : Mapping::Kind::virtual_memory;
    }
    // The range of virtual memory is its whole reservation.
    if (whole.kind == Mapping::Kind::virtual_memory) {
      whole.reserved_end = whole.begin + whole.bytes;
      std::tie(whole.begin, whole.bytes) = std::pair(part.begin, part.bytes);
    }
    return if_it_holds(whole, address);
  }

  /// Within a reservation the kind is known, and the attributes that tell it are the slow ones.
  Mapping mapping_after(const Mapping& before) override {
    const std::byte* address = before.begin + before.bytes;
    if (number_of(address) >= number_of(before.reserved_end)) return mapping_at(address);
    unsigned type = 0;
    Mapping next{.kind = Mapping::Kind::virtual_memory, .reserved_end = before.reserved_end};
    examine(address,
            {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
             CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE},
            type, next.gpu, next.begin, next.bytes);
    if (type != CU_MEMORYTYPE_DEVICE) return mapping_at(address);
    return if_it_holds(next, address);
  }

  Grant grant_allocations(int gpu, int peer) override {
    const Visit visit(gpu);
    const CaptureExemption exemption;
    const CUresult result = exec::driver().cuCtxEnablePeerAccess(exec::context_of(peer), 0);
    if (result == CUDA_ERROR_TOO_MANY_PEERS || result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED) return Grant::refused;
    if (result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return Grant::was_there;
    check(result, granting);
    return Grant::made;
  }

  void revoke_allocations(int gpu, int peer) override {
    const Visit visit(gpu);
    const CaptureExemption exemption;
    check(exec::driver().cuCtxDisablePeerAccess(exec::context_of(peer)), granting);
  }

  std::vector<void*> pools_of(int gpu) override {
    std::array<CUmemoryPool, 2> pools{};
    if (exec::driver().cuDeviceGetDefaultMemPool(pools.data(), gpu) == CUDA_ERROR_NOT_SUPPORTED) return {};
    check(exec::driver().cuDeviceGetMemPool(&pools[1], gpu), granting);
    return {pools.begin(), pools.begin() + (pools[0] == pools[1] ? 1 : 2)};
  }

  bool is_granted(int gpu, const Mapping& mapping) override {
    CUmemLocation location = location_of(gpu);
    if (mapping.kind == Mapping::Kind::pooled) {
      CUmemAccess_flags flags{};
      check(exec::driver().cuMemPoolGetAccess(&flags, static_cast<CUmemoryPool>(mapping.pool), &location), granting);
      return flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    unsigned long long flags = 0;
    return exec::driver().cuMemGetAccess(&flags, &location, number_of(mapping.begin)) == CUDA_SUCCESS &&
           flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }

  void grant(int gpu, const Mapping& mapping) override {
    const Visit visit(gpu);
    const CaptureExemption exemption;
    // Such as a kernel's own arrays, which look like virtual memory and are reached like allocations.
    if (mapping.kind == Mapping::Kind::virtual_memory && !has_handle(mapping.begin)) return;
    const CUmemAccessDesc access{location_of(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(mapping.kind == Mapping::Kind::pooled
              ? exec::driver().cuMemPoolSetAccess(static_cast<CUmemoryPool>(mapping.pool), &access, 1)
              : exec::driver().cuMemSetAccess(number_of(mapping.begin), mapping.bytes, &access, 1),
          granting);
  }

  std::shared_ptr<std::byte> allocate(int device, int for_gpu, std::size_t bytes) override {
    const Visit visit(for_gpu);
    const CaptureExemption exemption;
    const bool on_host = device == cpu_device;
    void* data = nullptr;
    check(on_host ? cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped) : cudaMalloc(&data, bytes),
          "cannot allocate a buffer for data on its way");
    return exec::defer_free_when_dropped(for_gpu, {static_cast<std::byte*>(data), on_host ? &cudaFreeHost : &cudaFree});
  }

  std::unique_ptr<memory::Backend> shared_memory(int gpu) override { return memory::make_cuda_backend(gpu); }

  std::shared_ptr<CUstream_st> make_stream(int gpu) override {
    const Visit visit(gpu);
    return {exec::make_stream().release(), [gpu](CUstream_st* stream) {
              const Visit again(gpu);
              cudaStreamDestroy(stream);
            }};
  }

  bool is_capturing(Stream stream) override {
    const Visit visit(stream.gpu);
    return exec::StreamState::of(stream.handle).capture.has_value();
  }

  Mark mark(Stream stream) override {
    const Visit visit(stream.gpu);
    const auto event = std::make_shared<exec::Event>();
    check(cudaEventRecord(event->get(), stream.handle), moving);
    return event;
  }

  void wait(Stream stream, const Mark& mark) override {
    const Visit visit(stream.gpu);
    check(cudaStreamWaitEvent(stream.handle, static_cast<const exec::Event*>(mark.get())->get()), moving);
  }

  void synchronize(Stream stream) override {
    const Visit visit(stream.gpu);
    const CaptureExemption exemption;
    check(cudaStreamSynchronize(stream.handle), moving);
  }

  void copy_by_kernel(Stream stream, std::span<const exec::Copy> copies) override {
    launch_copies(copies, launcher(stream));
  }
  void sum_by_kernel(Stream stream, const Sum& sum) override { launch_sum(sum, launcher(stream)); }

  void copy_with_host(Stream stream, const exec::Copy& copy) override {
    const Visit visit(stream.gpu);
    const CaptureExemption exemption;
    if (copy.slabs > 1 && std::max(copy.destination_pitch, copy.source_pitch) <= INT_MAX) {
      return check(cudaMemcpy2DAsync(copy.destination, copy.destination_pitch, copy.source, copy.source_pitch,
                                     copy.bytes, copy.slabs, cudaMemcpyDefault, stream.handle),
                   moving);
    }
    for (std::size_t row = 0; row < copy.slabs; ++row) {
      check(cudaMemcpyAsync(static_cast<std::byte*>(copy.destination) + (row * copy.destination_pitch),
                            static_cast<const std::byte*>(copy.source) + (row * copy.source_pitch), copy.bytes,
                            cudaMemcpyDefault, stream.handle),
            moving);
    }
  }

 private:
  static Launcher launcher(Stream stream) {
    return [stream](const exec::Launch& launch) {
      const Visit visit(stream.gpu);
      exec::Piece piece{0, 1};
      std::array<void*, 2> parameters{const_cast<void*>(launch.args), &piece};
      check(cudaLaunchKernel(exec::gpu_kernels()[launch.kernel->on_gpu], static_cast<unsigned>(launch.blocks),
                             static_cast<unsigned>(launch.threads), parameters.data(), 0, stream.handle),
            moving);
    };
  }
};

}  // namespace

std::unique_ptr<Driver> make_cuda_driver() { return std::make_unique<CudaDriver>(); }

}  // namespace peerheap::peer
