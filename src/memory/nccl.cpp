#include "memory/nccl.hpp"

#include <cstring>
#include <list>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/gpu.hpp"
#include "exec/host/cpu_queue.hpp"

namespace peerheap::memory {
namespace {

using nccl::library;

void with_gpu_current(std::optional<int> gpu, const std::function<void()>& work) {
  gpu ? exec::run_on_gpu_thread(*gpu, work) : work();
}

[[noreturn]] void refuse_unmapped() {
  throw Error(
      "NCCL registered the window without mapping it into the peers. That needs peer access between all the GPUs, and "
      "neither NCCL_WIN_ENABLE nor NCCL_CUMEM_ENABLE set to 0; try cuda or pinned memory");
}

}  // namespace

/// All that is registered with the communicator. The windows' users share it, so it goes last, in NCCL's order.
struct NcclBackend::Registry {
  struct Entry {
    ncclWindow_vidmem* registration;
    std::shared_ptr<std::byte> memory;
    std::weak_ptr<void> users;
  };

  explicit Registry(std::shared_ptr<nccl::Comm> owned) : comm(std::move(owned)) {}
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;

  ~Registry() {
    try {
      with_gpu_current(comm->gpu(), [this] {
        for (const auto& one : device_comms) library().ncclDevCommDestroy(comm->handle(), one.data());
        for (const Entry& entry : windows) library().ncclCommWindowDeregister(comm->handle(), entry.registration);
      });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down
    }
  }

  std::shared_ptr<nccl::Comm> comm;
  std::list<Entry> windows;  // the same on all ranks
  std::vector<std::vector<std::byte>> device_comms;
};

NcclBackend::NcclBackend(std::optional<int> gpu, std::shared_ptr<nccl::Comm> comm)
    : gpu_(gpu),
      plain_(gpu ? make_cuda_backend(*gpu) : make_host_backend()),
      registry_(comm ? std::make_shared<Registry>(std::move(comm)) : nullptr) {}

std::shared_ptr<std::byte> NcclBackend::outlasting_work(std::shared_ptr<std::byte> memory) const {
  if (gpu_) return exec::defer_free_when_dropped(*gpu_, std::move(memory));
  std::byte* data = memory.get();
  return {data, [held = std::move(memory)](std::byte* /*data*/) mutable {
            detail::CpuQueue::free_after_queued_work([last = std::move(held)] {});
          }};
}

ExportedHandle NcclBackend::export_new(std::size_t bytes) {
  void* data = nullptr;
  with_gpu_current(gpu_, [&] {
    if (const int result = library().ncclMemAlloc(&data, bytes); result != nccl::success)
      throw OutOfMemory(text("cannot allocate ", bytes, " bytes: NCCL says ", library().describe(result)));
  });
  std::shared_ptr<std::byte> memory(static_cast<std::byte*>(data), library().ncclMemFree);
  // An allocator's block has no window to wait for its last use.
  return {nullptr, bytes, registry_ ? std::move(memory) : outlasting_work(std::move(memory))};
}

void NcclBackend::call(bootstrap::HostGroup& host_group, const char* operation, const char* what,
                       std::function<int(ncclComm*, CUstream_st*)> function) {
  std::exception_ptr refusal;
  host_group.fail_on_error([&] {
    try {
      registry_->comm->call(what, nccl::WaitPolicy::of(host_group, operation).once_met(), std::move(function));
    } catch (const InvalidArgument&) {
      refusal = std::current_exception();
    }
  });
  host_group.together(operation, [&] {
    if (refusal) std::rethrow_exception(refusal);
  });
}

void NcclBackend::deregister_dropped(bootstrap::HostGroup& host_group, const char* operation) {
  auto& windows = registry_->windows;
  if (windows.empty()) return;
  const auto parts = host_group.agree(operation, [&] {
    bootstrap::Part mine;
    // Unmapping can wait for the GPU's kernels, and one of those for a rank that is in here.
    const bool quiet = !gpu_ || exec::falls_idle(*gpu_, os::Duration(2));
    for (const auto& entry : windows) mine.bytes += quiet && entry.users.expired() ? 'x' : '-';
    return mine;
  });
  std::size_t index = 0;
  windows.remove_if([&](const Registry::Entry& entry) {
    const std::size_t place = index++;
    if (std::ranges::any_of(parts, [&](const auto& part) { return part.bytes.at(place) != 'x'; })) return false;
    with_gpu_current(gpu_, [&] { library().ncclCommWindowDeregister(registry_->comm->handle(), entry.registration); });
    return true;
  });
}

Window NcclBackend::share(bootstrap::HostGroup& host_group, const char* operation,
                          const std::function<ExportedHandle()>& exported) {
  deregister_dropped(host_group, operation);
  ExportedHandle mine{};
  exchange(host_group, operation, exported, mine);
  const auto registration = std::make_shared<ncclWindow_vidmem*>();
  call(host_group, operation, "cannot register a window",
       [mine, registration](ncclComm* comm, CUstream_st* /*stream*/) {
         return library().ncclCommWindowRegister(comm, mine.data.get(), mine.bytes, registration.get(),
                                                 nccl::symmetric_window);
       });

  Window window{nullptr, 0, mine.bytes, mine.data.get(), *registration};
  std::byte* first = nullptr;
  // What registers without mappings has another kind of handle, which only the communicator's end gets rid of.
  host_group.together(operation, [&] { find_peers(window, first); });
  const auto users = std::make_shared<std::shared_ptr<Registry>>(registry_);
  registry_->windows.push_back({window.registration, mine.data, users});
  window.first = outlasting_work({users, first});
  return window;
}

void NcclBackend::find_peers(Window& window, std::byte*& first) const {
  if (window.registration == nullptr) refuse_unmapped();
  const nccl::Comm& comm = *registry_->comm;
  if (library().ncclGetLsaDevicePointer == nullptr) {
    nccl::WindowOf228 layout{};
    if (!gpu_) {
      std::memcpy(&layout, window.registration, sizeof(layout));
    } else if (!exec::read_if_on_gpu(*gpu_, &layout, window.registration, sizeof(layout))) {
      refuse_unmapped();
    }
    // With too few ranks in NCCL's team of those that map each other, the last rank's place is not its rank.
    if (layout.place != comm.rank() || layout.rank != comm.rank() || layout.first == nullptr) refuse_unmapped();
    first = layout.first;
    window.stride = std::size_t{layout.stride_in_4_gib} << 32;
    return;
  }
  window.stride = window.bytes;
  for (int rank = 0; rank < comm.size(); ++rank) {
    void* theirs = nullptr;
    if (library().ncclGetLsaDevicePointer(window.registration, 0, rank, &theirs) != nccl::success || theirs == nullptr)
      refuse_unmapped();
    if (rank == 0) first = static_cast<std::byte*>(theirs);
    if (rank == 1) window.stride = bytes_between(first, theirs);
    if (bytes_between(first, theirs) != window.stride * static_cast<std::size_t>(rank) || window.stride > byte_limit)
      throw Error("this NCCL does not map the ranks' windows at even distances, as peerheap needs; use cuda memory");
  }
}

void NcclBackend::make_device_comm(bootstrap::HostGroup& host_group, const char* operation, const void* requirements,
                                   void* result, std::size_t bytes) {
  const auto made = std::make_shared<std::vector<std::byte>>(bytes);
  call(host_group, operation, "cannot make a device communicator", [=](ncclComm* comm, CUstream_st* /*stream*/) {
    return library().ncclDevCommCreate(comm, requirements, made->data());
  });
  std::memcpy(result, made->data(), bytes);
  registry_->device_comms.push_back(std::move(*made));
}

}  // namespace peerheap::memory
