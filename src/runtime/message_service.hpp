// What a communicator's life needs of its sends and receives. The p2p feature implements it, static functions included.
#pragma once

#include <memory>
#include <span>

#include "bootstrap/host_group.hpp"
#include "exec/executor.hpp"
#include "kernel/kernel.hpp"
#include "memory/backend.hpp"
#include "runtime/topology.hpp"

namespace peerheap::runtime {

/// What becomes of receives that are not matched.
enum class Unmatched : std::uint8_t { awaited, cancelled };

/// Thread-safe.
class MessageService {
 public:
  /// What it needs in each rank's window, zeroed.
  static std::size_t window_bytes(int ranks);

  /// `offset` is where those bytes start.
  static std::unique_ptr<MessageService> make(bootstrap::HostGroup& host_group, const Topology& topology,
                                              memory::Backend& backend, exec::Executor& executor,
                                              const kernel::Handle& comm, std::uint32_t offset);

  virtual ~MessageService() = default;

  /// Poll this: it is true once all that the rank has queued outside graphs has run, and no request is pending. After
  /// the executor's other work it launches the kernel that waits for those. Once it has cancelled, the rank takes no
  /// more calls.
  [[nodiscard]] virtual bool has_finished(Unmatched unmatched) = 0;

  /// Whether that would have to wait for a peer.
  [[nodiscard]] virtual bool has_pending() const = 0;

  /// Whether a request that is not complete may read or write `memory`.
  [[nodiscard]] virtual bool has_request_on(std::span<const std::byte> memory) = 0;

  /// For a process that ends.
  virtual void stop() = 0;
};

}  // namespace peerheap::runtime
