// Memory that somebody else's allocator manages, as PyTorch's does, and that ranks make symmetric afterwards.
//
// A block is local when it is made, and belongs to no communicator. A rendezvous pairs one block of each rank and maps
// them side by side, like a segment of the heap. So an external allocation has two addresses: the one that its
// allocator knows, and the one in the window, which is the only one that our kernels use.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "bootstrap/host_group.hpp"
#include "memory/backend.hpp"
#include "memory/heap/location.hpp"

namespace peerheap::heap {

/// Local and thread-safe. Each block holds a file descriptor, unless it is `nccl` memory. Throws OutOfMemory.
std::byte* allocate_block(const memory::Kind& kind, std::size_t bytes);

/// Local, and never waits: peers keep their mappings, and queued work stays safe. Ignores an unknown address.
void release_block(const void* block) noexcept;

/// Whether there is such a block, and no more communicators than that have made it symmetric.
bool is_block_shared_by(const std::byte* block, std::ptrdiff_t communicators);

/// Says what later rendezvous are to share, once other memory has been mapped at the block's address.
void replace_block_memory(const std::byte* block, std::shared_ptr<const os::Fd> fd);

/// The blocks that one communicator has made symmetric.
class ExternalAllocations : public std::enable_shared_from_this<ExternalAllocations> {
 public:
  /// The offset of a range in its block. Throws InvalidArgument unless it lies within one block of that kind.
  static std::size_t offset_in_block(const memory::Kind& kind, const void* data, std::size_t bytes);

  /// Collective. Pairs the blocks that hold each rank's `data`, as buffer `number`. Fails on all ranks or none.
  void admit(bootstrap::HostGroup& host_group, memory::Backend& backend, const void* data, std::uint64_t number);

  /// As Heap::find, for either address of an external allocation. Thread-safe.
  std::optional<Location> find(const char* operation, const char* argument, const void* data, std::size_t bytes,
                               std::shared_ptr<const void>* keep) const;

  /// By their buffers' numbers.
  [[nodiscard]] std::map<std::uint64_t, memory::Window> windows() const;

  void dismiss(const std::byte* block) noexcept;

 private:
  struct ExternalAllocation {
    std::uint64_t number;
    memory::Window window;
    int rank;
    int ranks;
    std::shared_ptr<const void> both_mappings;
  };

  std::atomic<bool> any_ = false;  // saves every other call the lock
  mutable std::mutex mutex_;
  std::map<const std::byte*, ExternalAllocation> by_block_;
};

}  // namespace peerheap::heap
