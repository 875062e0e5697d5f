// Streams and events through c10's interface for any device, so that compiling needs no CUDA header.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/Storage.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

namespace peerheap_torch {

/// A group's streams and events on its GPU.
class Gpu {
 public:
  explicit Gpu(c10::Device where) : device(where) {}

  [[nodiscard]] c10::Stream current() const { return api_.getStream(device); }

  /// For copies that must not queue behind a wait. PyTorch has few streams, so only a group that needs it takes one.
  c10::Stream for_unpacking() {
    const std::scoped_lock lock(mutex_);
    if (!for_unpacking_) for_unpacking_ = api_.getStreamFromGlobalPool(device, /*isHighPriority=*/true);
    return *for_unpacking_;
  }

  /// Keeps the allocator from reusing that memory until the stream has done what it holds by the time it is freed.
  /// Memory that was allocated on that stream needs nothing, and costs nothing.
  void record_use(const std::vector<c10::Storage>& memory, const c10::Stream& stream) const {
    for (const c10::Storage& storage : memory) api_.recordDataPtrOnStream(storage.data_ptr(), stream);
  }

  c10::Event take_event() {
    const std::scoped_lock lock(mutex_);
    if (spare_events_.empty()) return c10::Event(c10::kCUDA);
    c10::Event event = std::move(spare_events_.back());
    spare_events_.pop_back();
    return event;
  }

  void give_back(c10::Event event) {
    const std::scoped_lock lock(mutex_);
    spare_events_.push_back(std::move(event));
  }

  /// While one lives, this thread's queries and copies cannot cancel another thread's capture of a graph.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) : guard_(gpu.device) { exchange_mode(); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { exchange_mode(); }

   private:
    void exchange_mode() {
      static auto* const exchange = reinterpret_cast<int (*)(int*)>(
          dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuThreadExchangeStreamCaptureMode"));
      exchange(&mode_);
    }

    c10::DeviceGuard guard_;
    int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
  };

 private:
  c10::impl::VirtualGuardImpl api_{c10::kCUDA};
  std::mutex mutex_;
  std::vector<c10::Event> spare_events_;
  std::optional<c10::Stream> for_unpacking_;

 public:
  const c10::Device device;

  /// For calls with `async_op`.
  const c10::Stream for_collectives = api_.getStreamFromGlobalPool(device, /*isHighPriority=*/true);

  /// The Work of the last call on `for_collectives`, only to compare with.
  std::atomic<const void*> latest = nullptr;
};

}  // namespace peerheap_torch
