#pragma once

#include <functional>

#include "memory/backend.hpp"

namespace peerheap::memory {

/// Anonymous shared memory. It needs no /dev/shm, and the kernel frees it after a crash.
class HostBackend : public Backend {
 public:
  [[nodiscard]] std::size_t granularity() const override;
  [[nodiscard]] os::Fd create(std::size_t bytes) override;

  /// Ranks that are threads of one process get one mapping, which lets ThreadSanitizer see their races.
  [[nodiscard]] std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) override;
  void remap(std::byte* first, std::span<const int> fds, std::size_t bytes) override;

 protected:
  /// Called once in each process for a new mapping. What it returns is kept in the mapping's place.
  virtual std::shared_ptr<std::byte> prepare(std::shared_ptr<std::byte> mapping, std::size_t /*bytes*/) {
    return mapping;
  }
};

}  // namespace peerheap::memory
