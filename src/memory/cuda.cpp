// GPU memory from the driver's virtual memory calls, shared through file descriptors.
#include <map>
#include <mutex>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/driver.hpp"
#include "memory/backend.hpp"

namespace peerheap::memory {
namespace {

using exec::check;
using exec::driver;

/// CUDA's handles of the memory that this process has exported, by descriptor. One that is imported has lost the mark
/// for network cards.
///
/// Ranks that are threads map the same handle, and driver 580 has crashed in cuMemUnmap while another of them was
/// closing. So the mutex also covers mapping, unmapping and releasing these handles.
struct Originals {
  std::mutex mutex;
  std::map<int, CUmemGenericAllocationHandle> handles;
};

void map_part(CUdeviceptr at, std::size_t bytes, int fd, bool replaces) {
  auto& originals = os::per_process<Originals>();
  const std::scoped_lock lock(originals.mutex);
  const auto found = originals.handles.find(fd);
  const bool original = found != originals.handles.end();
  CUmemGenericAllocationHandle handle = original ? found->second : 0;
  if (!original) {
    check(driver().cuMemImportFromShareableHandle(&handle, reinterpret_cast<void*>(static_cast<std::intptr_t>(fd)),
                                                  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          "cannot import a peer's GPU memory");
  }
  CUresult result = replaces ? driver().cuMemUnmap(at, bytes) : CUDA_SUCCESS;
  if (result == CUDA_SUCCESS) result = driver().cuMemMap(at, bytes, 0, handle, 0);
  if (!original) driver().cuMemRelease(handle);
  check(result, "cannot map a peer's GPU memory");
}

/// A range of addresses, and the parts of it that have been mapped so far.
class Mapping {
 public:
  Mapping(std::size_t part_bytes, std::size_t parts) : part_bytes_(part_bytes), parts_(parts) {
    check(driver().cuMemAddressReserve(&first_, part_bytes * parts, 0, 0, 0), "cannot reserve GPU addresses");
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  ~Mapping() {
    const std::scoped_lock lock(unmapping_);
    while (mapped_ > 0) driver().cuMemUnmap(first_ + (--mapped_ * part_bytes_), part_bytes_);
    driver().cuMemAddressFree(first_, part_bytes_ * parts_);
  }

  void append(int fd) {
    map_part(first_ + (mapped_ * part_bytes_), part_bytes_, fd, /*replaces=*/false);
    ++mapped_;
  }

  [[nodiscard]] CUdeviceptr first() const { return first_; }

 private:
  std::mutex& unmapping_ = os::per_process<Originals>().mutex;
  CUdeviceptr first_ = 0;
  std::size_t part_bytes_;
  std::size_t parts_;
  std::size_t mapped_ = 0;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int gpu) : gpu_(gpu) {
    if (exec::attribute(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0) {
      throw Error("this GPU cannot share memory through file descriptors; try PEERHEAP_MEMORY=pinned");
    }
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = gpu;
    // Without this, a network card cannot register the memory.
    properties_.allocFlags.gpuDirectRDMACapable =
        exec::attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0 ? 1 : 0;
    check(driver().cuMemGetAllocationGranularity(&granularity_, &properties_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "cannot get the GPU's page size");
  }

  [[nodiscard]] std::size_t granularity() const override { return granularity_; }

  os::Fd create(std::size_t bytes) override {
    auto [fd, handle] = create_and_export(bytes);
    driver().cuMemRelease(handle);
    return std::move(fd);
  }

  ExportedHandle export_new(std::size_t bytes) override {
    auto [fd, handle] = create_and_export(bytes);
    auto& originals = os::per_process<Originals>();
    const auto forget = [&originals, kept = handle](const os::Fd* dropped) {
      const std::unique_ptr<const os::Fd> closing(dropped);
      const std::scoped_lock lock(originals.mutex);
      driver().cuMemRelease(kept);
      originals.handles.erase(dropped->get());
    };
    ExportedHandle offer{{new os::Fd(std::move(fd)), forget}, bytes};
    const std::scoped_lock lock(originals.mutex);
    originals.handles[offer.fd->get()] = handle;
    return offer;
  }

  std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) override {
    const exec::GpuScope scope(gpu_);
    const exec::CaptureExemption exemption;
    const auto mapping = std::make_shared<Mapping>(bytes, fds.size());
    for (const int fd : fds) mapping->append(fd);
    allow(mapping->first(), bytes * fds.size());
    return exec::defer_free_when_dropped(gpu_, {mapping, reinterpret_cast<std::byte*>(mapping->first())});
  }

  void remap(std::byte* first, std::span<const int> fds, std::size_t bytes) override {
    const exec::GpuScope scope(gpu_);
    const exec::CaptureExemption exemption;
    for (std::size_t part = 0; part < fds.size(); ++part) {
      if (fds[part] < 0) continue;
      const auto at = reinterpret_cast<CUdeviceptr>(first + (part * bytes));
      map_part(at, bytes, fds[part], /*replaces=*/true);
      allow(at, bytes);
    }
  }

 private:
  std::pair<os::Fd, CUmemGenericAllocationHandle> create_and_export(std::size_t bytes) {
    const exec::GpuScope scope(gpu_);
    const exec::CaptureExemption exemption;
    CUmemGenericAllocationHandle handle{};
    check(driver().cuMemCreate(&handle, bytes, &properties_, 0),
          text("cannot allocate ", bytes, " bytes on the GPU").c_str());
    int fd = -1;
    const CUresult result =
        driver().cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (result != CUDA_SUCCESS) driver().cuMemRelease(handle);
    check(result, "cannot export GPU memory");
    return {os::Fd(fd), handle};
  }

  void allow(CUdeviceptr first, std::size_t bytes) const {
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(driver().cuMemSetAccess(first, bytes, &access, 1), "cannot reach a peer's GPU memory");
  }

  int gpu_;
  CUmemAllocationProp properties_{};
  std::size_t granularity_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(int gpu) { return std::make_unique<CudaBackend>(gpu); }

}  // namespace peerheap::memory
