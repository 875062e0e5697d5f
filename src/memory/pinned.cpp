// Shared host memory that every GPU reaches over PCIe, for GPUs without working peer access.
#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/driver.hpp"
#include "memory/host.hpp"

namespace peerheap::memory {
namespace {

class PinnedBackend final : public HostBackend {
 public:
  explicit PinnedBackend(int gpu) : gpu_(gpu) {
    if (exec::attribute(gpu, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) == 0) {
      throw Error("this GPU cannot use pinned memory at its host address");
    }
  }

  std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) override {
    return exec::defer_free_when_dropped(gpu_, HostBackend::map(fds, bytes));
  }

  void remap(std::byte* first, std::span<const int> fds, std::size_t bytes) override {
    const exec::GpuScope scope(gpu_);
    const exec::CaptureExemption exemption;
    exec::check(cudaHostUnregister(first), "cannot unpin host memory");
    HostBackend::remap(first, fds, bytes);
    pin(first, bytes * fds.size());
  }

 protected:
  std::shared_ptr<std::byte> prepare(std::shared_ptr<std::byte> mapping, std::size_t bytes) override {
    const exec::GpuScope scope(gpu_);
    const exec::CaptureExemption exemption;
    pin(mapping.get(), bytes);
    return {mapping.get(), [mapping](std::byte* data) mutable {
              cudaHostUnregister(data);
              mapping.reset();  // the deleter itself lives on for as long as a weak pointer does
            }};
  }

 private:
  static void pin(std::byte* data, std::size_t bytes) {
    exec::check(cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
                "cannot pin host memory");
  }

  int gpu_;
};

}  // namespace

std::unique_ptr<Backend> make_pinned_backend(int gpu) { return std::make_unique<PinnedBackend>(gpu); }

}  // namespace peerheap::memory
