// GPU memory from ncclMemAlloc, in windows that are registered with a NCCL communicator, at the addresses that NCCL has
// mapped them to.
//
// Registering is collective. So what two ranks set up between themselves, an inbox for messages, is plain `cuda`
// memory. NCCL places a window by the holes that earlier ones have left, and its multicast needs the same place on all
// ranks. So a window is deregistered only inside a later `share`, once all ranks have let go of it.
#pragma once

#include <map>

#include "memory/backend.hpp"
#include "nccl/comm.hpp"

namespace peerheap::memory {

class NcclBackend final : public Backend {
 public:
  /// `comm` has the ranks of the host group that will `share`.
  NcclBackend(std::optional<int> gpu, std::shared_ptr<nccl::Comm> comm);

  [[nodiscard]] std::size_t granularity() const override { return plain_->granularity(); }
  [[nodiscard]] os::Fd create(std::size_t bytes) override { return plain_->create(bytes); }
  [[nodiscard]] std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) override {
    return plain_->map(fds, bytes);
  }

  [[nodiscard]] ExportedHandle export_new(std::size_t bytes) override;
  Window share(bootstrap::HostGroup& host_group, const char* operation,
               const std::function<ExportedHandle()>& exported) override;

  /// Fills `result`, which has `bytes`, as ncclDevCommCreate does. Collective, like `share`.
  void make_device_comm(bootstrap::HostGroup& host_group, const char* operation, const void* requirements, void* result,
                        std::size_t bytes);

 private:
  struct Registry;

  /// Runs a collective call of NCCL's. A refusal is thrown on all ranks; any other error fails the host group.
  void call(bootstrap::HostGroup& host_group, const char* operation, const char* what,
            std::function<int(ncclComm*, CUstream_st*)> function);
  void deregister_dropped(bootstrap::HostGroup& host_group, const char* operation);
  void find_peers(Window& window, std::byte*& first) const;

  /// The same memory, with an owner that lets go only once queued work has done with it.
  [[nodiscard]] std::shared_ptr<std::byte> outlasting_work(std::shared_ptr<std::byte> memory) const;

  std::optional<int> gpu_;
  std::unique_ptr<Backend> plain_;
  std::shared_ptr<Registry> registry_;
};

}  // namespace peerheap::memory
