// The symmetric heap. Every rank keeps the same books, and changes them only inside `allocate`, by what all have said.
//
// A buffer's life: it is live; this rank lets go of it; all ranks have said that they let go; the work that each had
// queued by then has run; its place is free. Segments that fall empty go back to the system.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/host_group.hpp"
#include "exec/executor.hpp"
#include "memory/backend.hpp"
#include "memory/heap/external_allocations.hpp"
#include "memory/heap/offset_allocator.hpp"
#include "memory/heap/relocation.hpp"
#include "peerheap/buffer.hpp"

namespace peerheap::heap {

class Heap {
 public:
  static constexpr std::size_t alignment = 256;

  /// `tidy` frees the memory that has been dropped, waiting at most the given time for a chance to.
  Heap(bootstrap::HostGroup& host_group, memory::Kind kind, memory::Backend& backend, exec::Executor& executor,
       std::function<void(os::Duration)> tidy)
      : host_group_(host_group), kind_(kind), backend_(backend), executor_(executor), tidy_(std::move(tidy)) {}

  /// Collective, and one at a time. Ranks must agree on the sizes and on `request`, which says them in words.
  std::shared_ptr<const detail::Allocation> allocate(const char* operation, std::size_t count,
                                                     std::size_t element_bytes, const std::string& request);

  /// Checks that all ranks name the same bytes of symmetric memory, or of blocks that it then makes symmetric (see
  /// external_allocations.hpp). Collective, like `allocate`.
  void rendezvous(const void* data, std::size_t bytes);

  /// Undoes a rendezvous on this rank. Thread-safe.
  void dismiss(const std::byte* block) noexcept { externals_->dismiss(block); }

  /// Gives nothing for ordinary memory. Throws InvalidArgument, naming the argument, for a range in the heap that does
  /// not lie within one live buffer. `keep` gets an owner of all ranks' copies. Thread-safe.
  std::optional<Location> find(const char* operation, const char* argument, const void* data, std::size_t bytes,
                               std::shared_ptr<const void>* keep = nullptr) const;

  /// The bytes that this rank's segments take.
  [[nodiscard]] std::size_t reserved() const;

  /// Its own, and those of the communicators that it was shrunk from, which all of its ranks can still reach.
  [[nodiscard]] std::vector<KnownWindow> all_windows() const;
  void inherit(std::vector<KnownWindow> windows) { inherited_ = std::move(windows); }

 private:
  /// The buffers that this rank has let go of, and not yet told the others of.
  struct Dropped {
    std::mutex mutex;
    std::list<std::size_t> offsets;
  };
  class Lease;

  struct Entry {
    std::uint64_t number;
    std::size_t bytes;
    std::weak_ptr<const detail::Allocation> user;
    int releases = 0;  // so many ranks have said that they let go
  };

  /// Buffers that all ranks have let go of, and this rank's work that may still use them.
  struct Batch {
    std::vector<std::size_t> offsets;
    std::shared_ptr<const exec::Marker> uses{};
  };

  void agree_on_request(std::size_t count, std::size_t element_bytes, const std::string& request);
  void reclaim(os::Duration wait_limit);
  std::size_t find_room(std::size_t bytes);
  void grow(std::size_t bytes);
  void widen_bounds(const std::byte* begin, std::size_t bytes);
  void drop_empty_segments();
  std::shared_ptr<const detail::Allocation> hand_out(std::size_t offset, std::size_t bytes,
                                                     std::shared_ptr<const Lease> lease);
  [[nodiscard]] std::size_t footprint(std::size_t bytes) const;

  bootstrap::HostGroup& host_group_;
  memory::Kind kind_;
  memory::Backend& backend_;
  exec::Executor& executor_;
  std::function<void(os::Duration)> tidy_;
  const char* operation_ = "";  // the call that is allocating

  // Segments have ranges of offsets with gaps between them, so that no free range spans two.
  OffsetAllocator free_;
  std::size_t next_offset_ = 0;
  std::uint64_t allocations_ = 0;
  std::deque<Batch> batches_;
  std::shared_ptr<Dropped> dropped_ = std::make_shared<Dropped>();
  std::vector<KnownWindow> inherited_;
  std::shared_ptr<ExternalAllocations> externals_ = std::make_shared<ExternalAllocations>();

  // No segment has ever lain outside these addresses, which saves most ordinary memory the lock.
  std::atomic<std::uintptr_t> lowest_ = UINTPTR_MAX;
  std::atomic<std::uintptr_t> highest_ = 0;

  mutable std::mutex mutex_;  // lets `find` read these two while `allocate` changes them
  std::map<std::size_t, memory::Window> segments_;
  std::map<std::size_t, Entry> entries_;
};

}  // namespace peerheap::heap
