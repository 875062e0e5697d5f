// CUDA's driver, found at run time so that the library loads on a machine that has none.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>

namespace peerheap::exec {

// clang-format off
#define PEERHEAP_DRIVER_CALLS(X) \
  X(cuCtxGetCurrent) X(cuCtxPopCurrent) X(cuCtxPushCurrent) X(cuCtxRecordEvent) X(cuCtxSetCurrent) \
  X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuGetErrorString) X(cuLaunchKernelEx) \
  X(cuMemAddressFree) X(cuMemAddressReserve) X(cuMemCreate) X(cuMemExportToShareableHandle) \
  X(cuMemGetAllocationGranularity) X(cuMemImportFromShareableHandle) X(cuMemMap) X(cuMemRelease) X(cuMemSetAccess) \
  X(cuMemUnmap) X(cuMemsetD32Async) X(cuModuleGetLoadingMode) X(cuPointerGetAttributes) X(cuStreamWriteValue32) \
  X(cuStreamWriteValue64) X(cuCtxEnablePeerAccess) X(cuDeviceGetDefaultMemPool) X(cuDeviceGetMemPool) \
  X(cuMemGetAccess) X(cuMemPoolGetAccess) X(cuMemPoolSetAccess) X(cuMemRetainAllocationHandle) \
  X(cuCtxDisablePeerAccess) X(cuCtxGetDevice) X(cuDeviceGetUuid)
// clang-format on

struct Driver {
#define PEERHEAP_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  PEERHEAP_DRIVER_CALLS(PEERHEAP_DECLARE)
#undef PEERHEAP_DECLARE
  decltype(&cuStreamGetCtx_v2) get_stream_context;  // what cuStreamGetCtx means since CUDA 12.5
};

/// Throws Error if there is no driver, or one older than CUDA 12.5.
const Driver& driver();

/// These throw OutOfMemory or Error, starting with `what`.
void check(cudaError_t result, const char* what);
void check(CUresult result, const char* what);

int attribute(int gpu, CUdevice_attribute which);

/// The GPU's primary context, which the runtime and all frameworks use. It is kept until the process ends.
CUcontext context_of(int gpu);

/// Makes a GPU current, and then puts back what was. A thread that had none keeps this one.
class GpuScope {
 public:
  explicit GpuScope(CUcontext context);
  explicit GpuScope(int gpu) : GpuScope(context_of(gpu)) {}
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope();

 private:
  bool pushed_ = false;
};

/// The same, but a thread that had no current GPU is left without one. Calls of the runtime on such a thread, those of
/// CaptureExemption too, belong inside it, or they would start GPU 0. If CUDA has shut down, those calls say so.
class GpuVisit {
 public:
  explicit GpuVisit(CUcontext context) noexcept;
  GpuVisit(const GpuVisit&) = delete;
  GpuVisit& operator=(const GpuVisit&) = delete;
  ~GpuVisit();

 private:
  bool pushed_ = false;
};

/// Lets this thread make calls that CUDA would otherwise refuse while some stream is being captured.
class CaptureExemption {
 public:
  CaptureExemption() noexcept { cudaThreadExchangeStreamCaptureMode(&mode_); }
  CaptureExemption(const CaptureExemption&) = delete;
  CaptureExemption& operator=(const CaptureExemption&) = delete;
  ~CaptureExemption() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// An event without timing, on the current GPU. Any thread may ask whether it has passed, or destroy it.
class Event {
 public:
  Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  [[nodiscard]] cudaEvent_t get() const { return event_; }

  /// Also true if the context is broken or going away, since nothing will run any more.
  [[nodiscard]] bool passed() const noexcept;

  /// Marks the work of all the GPU's streams, without waiting. Like cudaDeviceSynchronize, it cannot be done while one
  /// of them is being captured.
  void record_all_streams(int gpu) const;

 private:
  CUcontext context_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

}  // namespace peerheap::exec
