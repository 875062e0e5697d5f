// A kind of memory that ranks can map from each other.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "base/os/fd.hpp"
#include "bootstrap/host_group.hpp"
#include "peerheap/options.hpp"

struct ncclWindow_vidmem;  // NOLINT(readability-identifier-naming)

namespace peerheap::memory {

/// The same amount of every rank's memory. Rank r's lies at `first + r * stride`.
struct Window {
  std::shared_ptr<std::byte> first;
  std::size_t stride = 0;
  std::size_t bytes = 0;

  /// Where users and other libraries know this rank's part. That may be a second address, which our kernels never use.
  std::byte* own = nullptr;
  ncclWindow_vidmem* registration = nullptr;

  [[nodiscard]] std::byte* of(int rank) const { return first.get() + (static_cast<std::size_t>(rank) * stride); }

  struct Spot {
    int owner;
    std::size_t offset;
  };

  /// Takes either address.
  [[nodiscard]] std::optional<Spot> locate(const void* data, int rank, int ranks) const;
};

/// One rank's memory, before it is shared.
struct ExportedHandle {
  std::shared_ptr<const os::Fd> fd;
  std::size_t bytes;
  std::shared_ptr<std::byte> data{};  // if it is mapped
};

class Backend {
 public:
  virtual ~Backend() = default;

  /// Sizes are multiples of this.
  [[nodiscard]] virtual std::size_t granularity() const = 0;

  /// Makes this rank's memory. It lives as long as a descriptor or a mapping of it does. Throws OutOfMemory.
  [[nodiscard]] virtual os::Fd create(std::size_t bytes) = 0;

  /// Maps all ranks' memory side by side, in rank order.
  [[nodiscard]] virtual std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) = 0;

  /// Puts other memory behind the parts of such a mapping whose descriptor is not -1. Nothing may use it meanwhile.
  virtual void remap(std::byte* /*first*/, std::span<const int> /*fds*/, std::size_t /*bytes*/) {
    throw Error("this kind of memory cannot be mapped again");
  }

  /// Memory for `share`. Throws OutOfMemory.
  [[nodiscard]] virtual ExportedHandle export_new(std::size_t bytes);

  /// Maps what all ranks offer. Collective. Fails on all ranks or none.
  virtual Window share(bootstrap::HostGroup& host_group, const char* operation,
                       const std::function<ExportedHandle()>& exported);

 protected:
  /// Makes `mine`. Throws Mismatch unless all ranks' have one size.
  static std::vector<bootstrap::Part> exchange(bootstrap::HostGroup& host_group, const char* operation,
                                               const std::function<ExportedHandle()>& exported, ExportedHandle& mine);
};

struct Kind {
  Memory memory;  // not `automatic`
  std::optional<int> gpu{};

  bool operator==(const Kind&) const = default;
};

/// One for `nccl` memory cannot `share`: see nccl.hpp.
std::unique_ptr<Backend> make_backend(const Kind& kind);
std::unique_ptr<Backend> make_host_backend();
std::unique_ptr<Backend> make_pinned_backend(int gpu);
std::unique_ptr<Backend> make_cuda_backend(int gpu);

/// Backend::share for new memory.
Window make_window(bootstrap::HostGroup& host_group, const char* operation, Backend& backend, std::size_t least_bytes);

}  // namespace peerheap::memory
