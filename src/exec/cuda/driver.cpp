#include "exec/cuda/driver.hpp"

#include <map>
#include <mutex>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {
namespace {

constexpr int oldest_driver = 12050;

template <class Function>
void find(Function& function, const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, oldest_driver, cudaEnableLegacyStream),
        "cannot load the CUDA driver");
  if (address == nullptr) throw Error(text("the CUDA driver has no ", name, "; peerheap needs CUDA 12.5 or later"));
  function = reinterpret_cast<Function>(address);
}

[[noreturn]] void refuse(bool out_of_memory, const char* what, const char* why) {
  if (out_of_memory) throw OutOfMemory(text(what, ": ", why));
  throw Error(text(what, ": ", why));
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = [] {
    Driver calls{};
#define PEERHEAP_FIND(name) find(calls.name, #name);
    PEERHEAP_DRIVER_CALLS(PEERHEAP_FIND)
#undef PEERHEAP_FIND
    find(calls.get_stream_context, "cuStreamGetCtx");
    return calls;
  }();
  return loaded;
}

void check(cudaError_t result, const char* what) {
  if (result != cudaSuccess) refuse(result == cudaErrorMemoryAllocation, what, cudaGetErrorString(result));
}

void check(CUresult result, const char* what) {
  if (result == CUDA_SUCCESS) return;
  const char* why = nullptr;
  driver().cuGetErrorString(result, &why);
  refuse(result == CUDA_ERROR_OUT_OF_MEMORY, what, why != nullptr ? why : "unknown CUDA error");
}

int attribute(int gpu, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, gpu), "cannot examine the GPU");
  return value;
}

CUcontext context_of(int gpu) {
  struct Contexts {
    std::mutex mutex;
    std::map<int, CUcontext> by_gpu;
  };
  auto& contexts = os::per_process<Contexts>();
  const std::scoped_lock lock(contexts.mutex);
  CUcontext& context = contexts.by_gpu[gpu];
  if (context == nullptr) check(driver().cuDevicePrimaryCtxRetain(&context, gpu), "cannot start CUDA on the GPU");
  return context;
}

GpuScope::GpuScope(CUcontext context) {
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "cannot get the current GPU");
  if (current == context) return;
  check(current == nullptr ? driver().cuCtxSetCurrent(context) : driver().cuCtxPushCurrent(context),
        "cannot switch to the communicator's GPU");
  pushed_ = current != nullptr;
}

GpuScope::~GpuScope() {  // NOLINT(bugprone-exception-escape): the driver has been loaded
  CUcontext ours = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&ours);
}

// NOLINTBEGIN(bugprone-exception-escape): whoever has a context has loaded the driver

GpuVisit::GpuVisit(CUcontext context) noexcept {
  CUcontext current = nullptr;
  driver().cuCtxGetCurrent(&current);
  pushed_ = current != context && driver().cuCtxPushCurrent(context) == CUDA_SUCCESS;
}

GpuVisit::~GpuVisit() {
  CUcontext ours = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&ours);
}

// NOLINTEND(bugprone-exception-escape)

Event::Event() {
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cannot create an event");
  driver().cuCtxGetCurrent(&context_);
}

Event::~Event() {
  const GpuVisit visit(context_);
  cudaEventDestroy(event_);
}

bool Event::passed() const noexcept {
  const GpuVisit visit(context_);
  const CaptureExemption exemption;
  return cudaEventQuery(get()) != cudaErrorNotReady;
}

void Event::record_all_streams(int gpu) const {
  check(driver().cuCtxRecordEvent(context_of(gpu), get()), "cannot follow the GPU's streams");
}

}  // namespace peerheap::exec
