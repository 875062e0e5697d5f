// Keeps the records of calls until no launch uses them, and counts the messages of requests that are not complete.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "ops/p2p/posted_batch.hpp"

namespace peerheap::ops {

/// For calls outside graphs. Thread-safe.
class Outstanding {
 public:
  using Descriptor = kernel::p2p::Descriptor;

  /// The first of a request's messages that would be past `request_limit`, or null.
  const Descriptor* first_excess(std::span<const Descriptor> messages);

  /// `end` is that of a launch which uses the batch's records. The `counted` messages are outstanding until then,
  /// and until they are complete.
  void add(std::shared_ptr<const exec::Completion> end, const PostedBatch& posted_batch,
           std::span<const Descriptor> counted);

  /// Whether a request that is not complete may have an array in `memory`.
  bool overlaps(std::span<const std::byte> memory);

 private:
  struct Use {
    std::shared_ptr<const exec::Completion> end;  // null once it has passed
    std::shared_ptr<const Records> records;
    std::size_t messages;
    std::vector<std::uint8_t> counters;
    std::uintptr_t lowest = UINTPTR_MAX;  // the counted messages' arrays lie between these addresses
    std::uintptr_t past_highest = 0;
  };

  void sweep();

  std::mutex mutex_;
  // By stream and thread, and so in the order in which they end; under the stream 0, in none.
  std::map<std::pair<std::uint64_t, std::thread::id>, std::vector<Use>> by_stream_;
  std::size_t uses_ = 0;
  std::size_t sweep_at_ = 0;
  std::array<std::uint32_t, 2 * (std::size_t{rank_limit} + 1)> counts_{};  // from each peer or any, and to it
};

}  // namespace peerheap::ops
