#include "exec/cuda/gpu.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstring>

#include "base/text.hpp"
#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/driver.hpp"
#include "exec/cuda/streams.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {
namespace {

std::atomic<decltype(&cuPointerGetAttributes)> noticed_query = nullptr;

/// CUDA calls a driver that is missing too old.
bool has_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  return library != nullptr && dlclose(library) == 0;
}

std::string cuda_release(int version) { return text("CUDA ", version / 1000, '.', version % 1000 / 10); }

}  // namespace

std::string why_no_gpu() { return has_driver() ? "CUDA finds no device" : "no CUDA driver is installed"; }

bool overlooks_gpus() { return false; }

int gpu_count() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess) return count;
  if (result == cudaErrorNoDevice || !has_driver()) return 0;
  std::string why = cudaGetErrorString(result);
  if (int version = 0; result == cudaErrorInsufficientDriver && cudaDriverGetVersion(&version) == cudaSuccess) {
    why += text(" (peerheap was built with ", cuda_release(CUDART_VERSION),
                version != 0 ? ", and the driver is for " + cuda_release(version) : "", ')');
  }
  throw Error("CUDA cannot start: " + why + ". To run on the CPU, ask for it, as PEERHEAP_MEMORY=host does");
}

std::string uuid_of(int ordinal) {
  CUuuid uuid{};
  check(driver().cuDeviceGetUuid(&uuid, ordinal), "cannot examine the GPU");  // under MIG, the instance's own
  std::string result = "GPU";
  for (std::size_t i = 0; i < sizeof(uuid.bytes); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) result += '-';
    const auto byte = static_cast<unsigned char>(uuid.bytes[i]);
    result += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  }
  return result;
}

Gpu describe_gpu(int ordinal) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "cannot examine the GPU");
  return {.ordinal = ordinal,
          .name = properties.name,
          .uuid = uuid_of(ordinal),
          .multiprocessors = properties.multiProcessorCount,
          .capability = (properties.major * 10) + properties.minor,
          .bytes = properties.totalGlobalMem,
          .under_mps = attribute(ordinal, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0};
}

int current_ordinal() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "cannot get the current GPU");
  return ordinal;
}

void set_current_ordinal(int ordinal) { check(cudaSetDevice(ordinal), "cannot make the GPU current"); }

Gpu open_gpu(std::optional<int> wanted, int rank) {
  const int count = gpu_count();
  if (count == 0) throw Error("no GPU can be used: " + why_no_gpu());
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "cannot get the current GPU");
  const int ordinal = !wanted && current != nullptr ? current_ordinal() : wanted.value_or(rank % count);
  if (ordinal < 0 || ordinal >= count) {
    throw InvalidArgument(text("there is no GPU ", ordinal, ": this process sees ", count));
  }
  const GpuScope scope(ordinal);
  return describe_gpu(ordinal);
}

bool loads_kernels_lazily() {
  CUmoduleLoadingMode mode = CU_MODULE_EAGER_LOADING;
  check(driver().cuModuleGetLoadingMode(&mode), "cannot get CUDA's loading mode");
  return mode == CU_MODULE_LAZY_LOADING;
}

void run_on_gpu_thread(int gpu, const std::function<void()>& work) {
  const GpuScope scope(gpu);
  const CaptureExemption exemption;
  work();
}

void run_on_own_stream(int gpu, const std::function<void(CUstream_st*)>& work) {
  run_on_gpu_thread(gpu, [&] {
    const OwnedStream stream = make_stream();
    work(stream.get());
    check(cudaStreamSynchronize(stream.get()), "the GPU has failed");
  });
}

std::shared_ptr<std::byte> allocate_pinned(int gpu, std::size_t bytes) {
  void* data = nullptr;
  run_on_gpu_thread(gpu, [&] { check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), "cannot pin host memory"); });
  std::memset(data, 0, bytes);
  return defer_free_when_dropped(gpu, {static_cast<std::byte*>(data), &cudaFreeHost});
}

bool is_being_captured(CUstream_st* stream) noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(stream, &status) == cudaSuccess && status != cudaStreamCaptureStatusNone;
}

void clear_on_gpu(int gpu, void* destination, std::size_t bytes) {
  run_on_own_stream(gpu, [&](cudaStream_t stream) {
    check(cudaMemsetAsync(destination, 0, bytes, stream), "cannot write to the GPU");
  });
}

bool read_if_on_gpu(int gpu, void* destination, const void* source, std::size_t bytes) {
  notice_driver();
  if (!is_gpu_memory(source)) return false;
  run_on_own_stream(gpu, [&](cudaStream_t stream) {
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "cannot read from the GPU");
  });
  return true;
}

void notice_driver() {
  if (noticed_query != nullptr) return;
  if (void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
    noticed_query = reinterpret_cast<decltype(&cuPointerGetAttributes)>(dlsym(library, "cuPointerGetAttributes"));
  }
}

bool is_gpu_memory(const void* address) {
  const auto query = noticed_query.load(std::memory_order_relaxed);
  if (query == nullptr) return false;
  unsigned type = 0;
  unsigned managed = 0;
  std::array wanted{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED};
  std::array<void*, 2> answers{&type, &managed};
  return query(wanted.size(), wanted.data(), answers.data(), reinterpret_cast<CUdeviceptr>(address)) == CUDA_SUCCESS &&
         type == CU_MEMORYTYPE_DEVICE && managed == 0;
}

}  // namespace peerheap::exec
