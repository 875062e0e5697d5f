// A kind of memory that ranks can map from each other.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "bootstrap/team.hpp"
#include "os/fd.hpp"
#include "peerheap/options.hpp"

namespace peerheap::memory {

class Backend {
 public:
  virtual ~Backend() = default;

  /// Sizes are multiples of this.
  [[nodiscard]] virtual std::size_t granularity() const = 0;

  /// Makes this rank's memory. It lives as long as a descriptor or a mapping of it does. Throws OutOfMemory.
  [[nodiscard]] virtual os::Fd create(std::size_t bytes) = 0;

  /// Maps all ranks' memory side by side, in rank order.
  [[nodiscard]] virtual std::shared_ptr<std::byte> map(std::span<const int> fds, std::size_t bytes) = 0;
};

struct Kind {
  Memory memory;  // not `automatic`
  int gpu = 0;

  bool operator==(const Kind&) const = default;
};

std::unique_ptr<Backend> make_backend(const Kind& kind);
std::unique_ptr<Backend> make_host_backend();
std::unique_ptr<Backend> make_pinned_backend(int gpu);
std::unique_ptr<Backend> make_cuda_backend(int gpu);

/// The same amount of every rank's memory. Rank r's lies at `first + r * stride`.
struct Window {
  std::shared_ptr<std::byte> first;
  std::size_t stride = 0;

  [[nodiscard]] std::byte* of(int rank) const { return first.get() + (static_cast<std::size_t>(rank) * stride); }
};

/// One rank's memory, from Backend::create.
struct Offer {
  std::shared_ptr<const os::Fd> fd;
  std::size_t bytes;
};

/// Maps what all ranks offer. Collective. Fails on all ranks or none.
Window share(bootstrap::Team& team, const char* operation, Backend& backend, const std::function<Offer()>& offer);

/// The same for new memory.
Window make_window(bootstrap::Team& team, const char* operation, Backend& backend, std::size_t least_bytes);

}  // namespace peerheap::memory
