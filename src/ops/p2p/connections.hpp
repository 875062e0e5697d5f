// A rank's buffers for each peer that it has sent to or received from.
//
// An inbox belongs to its receiver, which makes each part of it when it first needs that or when the sender asks. A
// thread answers those requests, so no rank ever waits for another to make a call: a first send would otherwise
// deadlock in a ring.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "base/os/shared_thread.hpp"
#include "bootstrap/host_group.hpp"
#include "exec/executor.hpp"
#include "memory/backend.hpp"
#include "ops/p2p/device/args.hpp"
#include "runtime/topology.hpp"

namespace peerheap::ops {

namespace p2p = kernel::p2p;

/// Thread-safe.
class Connections {
 public:
  /// It tells the kernels of each address through `host`.
  Connections(bootstrap::HostGroup& host_group, const runtime::Topology& topology, memory::Backend& backend,
              exec::Executor& executor, p2p::HostWords& host);
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;
  ~Connections();

  /// Gives a part of the receiver's inbox, which it sets up if need be. OutOfMemory leaves the communicator usable.
  std::byte* open(int peer, bool sending, p2p::SizeClass size);

  /// The queue for all sends with this tag. The first tag to ask for one of its own keeps that.
  [[nodiscard]] std::uint8_t queue_for(int peer, std::uint32_t tag);

  /// Whether sends with this tag, which has a queue of its own, may use the pair's buffers. The first to ask keeps
  /// them.
  [[nodiscard]] bool claim_buffers(int peer, std::uint32_t tag);

  /// Whether any message may have been sent to this rank or by it. If none has, a peer's first one finds it gone.
  [[nodiscard]] bool stop_answering();
  [[nodiscard]] bool in_use() const { return in_use_; }

  /// The shape of a ring, which is the same on all ranks.
  [[nodiscard]] std::uint32_t channels() const { return channels_; }
  [[nodiscard]] std::uint32_t chunk_bytes() const { return chunk_bytes_; }

  /// The most bytes in a buffered message.
  [[nodiscard]] std::uint32_t buffer_bytes() const { return buffer_bytes_; }

  /// The most for the eager and buffered kernels.
  [[nodiscard]] int quick_blocks() const { return quick_blocks_; }

  /// For a large message: one for each channel, and if those are many, one more that leads.
  [[nodiscard]] int blocks() const { return blocks_; }

  /// The memory that this rank has given to a peer's messages.
  [[nodiscard]] std::size_t bytes_for(int peer);

 private:
  struct Part {
    std::mutex mutex;
    std::shared_ptr<std::byte> mapping;
    std::atomic<std::byte*> address = nullptr;
  };

  struct Pair {
    std::array<std::atomic<std::uint32_t>, p2p::tag_queues> queue_owners{};  // one more than their tags
    std::atomic<std::uint32_t> buffer_owner = 0;
    std::array<Part, p2p::size_classes> sending;
    std::array<Part, p2p::size_classes> receiving;
    std::mutex mutex;  // is never held while waiting for the peer, whose own request may need it
    std::array<std::shared_ptr<const os::Fd>, p2p::size_classes> own;  // also for the next few, if they share it
    std::shared_ptr<std::byte> unexpected;
  };

  /// Where memory comes in large pages, several senders' parts share one.
  struct Layout {
    std::size_t part_bytes;
    int parts;
    std::size_t bytes;
  };

  [[nodiscard]] Pair& pair(int peer) { return pairs_[static_cast<std::size_t>(peer)]; }
  [[nodiscard]] Layout layout_of(p2p::SizeClass size) const;
  std::shared_ptr<const os::Fd> own_memory(int sender, p2p::SizeClass size);
  void make_store(int sender);

  bootstrap::HostGroup& host_group_;
  memory::Backend& backend_;
  exec::Executor& executor_;
  p2p::HostWords& host_;
  int blocks_;
  std::uint32_t channels_;
  std::uint32_t chunk_bytes_;
  std::uint32_t buffer_bytes_;
  int quick_blocks_;
  std::deque<Pair> pairs_;
  std::atomic<bool> in_use_ = false;
  std::optional<os::SharedThread::Task> task_;
};

}  // namespace peerheap::ops
