// A rank's buffers for each peer that it has sent to or received from.
//
// An inbox belongs to its receiver, which makes it when it first needs it or when the sender asks. A thread answers
// those requests, so no rank ever waits for another to make a call: a first send would otherwise deadlock in a ring.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "bootstrap/team.hpp"
#include "exec/executor.hpp"
#include "memory/backend.hpp"
#include "ops/site.hpp"
#include "os/shared_thread.hpp"
#include "protocol/message/args.hpp"

namespace peerheap::ops {

/// Thread-safe.
class Connections {
 public:
  /// One direction.
  struct Way {
    std::byte* inbox;
    protocol::Ledger* ledger;
  };

  Connections(bootstrap::Team& team, const Site& site, memory::Backend& backend, exec::Executor& executor);
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;
  ~Connections();

  /// Whether `open` has been called for either direction. What is left to do then touches no stream.
  [[nodiscard]] bool known(int peer) const { return pair(peer).known.load(std::memory_order_acquire); }

  /// Sets it up if need be. OutOfMemory leaves the communicator usable.
  Way open(int peer, bool sending);

  /// Whether sends with this tag may use its express slots. The first tag to ask for them keeps them.
  [[nodiscard]] bool claim_express(int peer, int tag);

  /// The shape of a ring, which is the same on all ranks.
  [[nodiscard]] std::uint32_t strands() const { return strands_; }
  [[nodiscard]] std::uint32_t chunk_bytes() const { return chunk_bytes_; }

  /// The most large messages that this rank receives at once.
  [[nodiscard]] std::uint32_t grant_limit() const { return grant_limit_; }

  /// The memory that this rank has given to a peer's messages, in both directions.
  [[nodiscard]] std::size_t bytes_for(int peer);

 private:
  struct Direction {
    std::mutex mutex;
    std::shared_ptr<std::byte> inbox;
  };

  struct Pair {
    std::atomic<bool> known = false;
    std::mutex mutex;  // is never held while waiting for the peer, whose own request may need it
    std::shared_ptr<std::byte> ledgers;
    std::shared_ptr<const os::Fd> own_inbox;
    std::array<std::atomic<int>, protocol::Slots::express_tags> express_owners{};  // one more than their tags
    Direction sending;
    Direction receiving;
  };

  [[nodiscard]] Pair& pair(int peer) const { return *pairs_[static_cast<std::size_t>(peer)]; }
  std::shared_ptr<const os::Fd> own_inbox(int sender);

  bootstrap::Team& team_;
  memory::Backend& backend_;
  exec::Executor& executor_;
  std::uint32_t strands_;
  std::uint32_t chunk_bytes_;
  std::uint32_t grant_limit_;
  std::size_t inbox_bytes_;
  std::vector<std::unique_ptr<Pair>> pairs_;
  std::optional<os::SharedThread::Task> task_;
};

}  // namespace peerheap::ops
