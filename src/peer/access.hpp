#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "peer/driver.hpp"

namespace peerheap::peer {

/// Who may reach what. Only the state of a link is remembered: memory can be remapped, so the driver is asked each
/// time.
class Access {
 public:
  explicit Access(Driver& driver)
      : driver_(driver),
        count_(driver.gpu_count()),
        links_(static_cast<std::size_t>(count_) * static_cast<std::size_t>(count_)) {}

  [[nodiscard]] int gpu_count() const { return count_; }

  /// Throws InvalidArgument unless there is such a GPU.
  void check_gpu(const char* operation, int gpu) const;

  /// Whether `gpu` reaches `peer`'s allocations, and a write has been seen to arrive. The first call makes it so.
  bool link_works(int gpu, int peer);

  bool enable(int gpu, int peer);

  /// Throws InvalidArgument, naming the argument, for a range that is not all mapped.
  bool enable(const char* operation, const char* argument, int gpu, const void* data, std::size_t bytes);

  /// Calls `visit(mapping)` for each that the range lies in. Throws like `enable`.
  template <class Visit>
  void for_each_mapping(const char* operation, const char* argument, const void* data, std::size_t bytes, Visit visit) {
    const auto* first = static_cast<const std::byte*>(data);
    Mapping mapping;
    for (std::size_t done = 0; done < bytes;) {
      mapping = done == 0 ? driver_.mapping_at(first) : driver_.mapping_after(mapping);
      // Only virtual memory goes on from one mapping into the next.
      if (mapping.kind == Mapping::Kind::unknown || (done != 0 && mapping.kind != Mapping::Kind::virtual_memory))
        refuse_range(operation, argument, done, bytes);
      visit(mapping);
      done = static_cast<std::size_t>(mapping.begin + mapping.bytes - first);
      if (done < bytes && mapping.kind != Mapping::Kind::virtual_memory) refuse_range(operation, argument, done, bytes);
    }
  }

 private:
  enum class State : std::uint8_t { untried, works, fails };

  [[noreturn]] static void refuse_range(const char* operation, const char* argument, std::size_t mapped,
                                        std::size_t bytes);
  bool try_link(int gpu, int peer);
  void grant(int gpu, const Mapping& mapping);

  Driver& driver_;
  int count_;
  std::vector<std::atomic<State>> links_;
  std::mutex mutex_;  // for all changes
};

}  // namespace peerheap::peer
