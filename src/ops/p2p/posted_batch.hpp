#pragma once

#include <atomic>
#include <memory>
#include <shared_mutex>
#include <vector>

#include "exec/task_sequence.hpp"
#include "ops/p2p/records.hpp"

namespace peerheap::ops {

class Messenger;

/// How a request finds the Messenger, which it may outlive.
struct MessengerLink {
  std::shared_mutex mutex;
  Messenger* messenger = nullptr;  // until that has taken over all waiting
};

/// A request's messages within the machine. Holding a stream for it launches the kernel that waits for them.
class PostedBatch final : public exec::Completion {
 public:
  [[nodiscard]] bool passed() const override;
  [[nodiscard]] bool captured() const override { return posted->captured(); }
  void hold(const char* operation, StreamRef stream) override;

  /// Only after the post has passed does false mean that they are complete.
  [[nodiscard]] bool has_pending() const;

  /// For a host that polls `passed`: starts the deadline, or only makes sure that the messages move.
  void wait_async(const char* operation);
  void nudge() const;

  /// Throws InvalidArgument if `close` has cancelled one of its receives.
  void check_not_cancelled(const char* operation) const;

  [[nodiscard]] kernel::Word result(std::size_t index) const {
    return kernel::load<kernel::Order::relaxed>(&records->outcomes[index].result);
  }

  std::shared_ptr<MessengerLink> link;
  std::shared_ptr<const Records> records;
  std::size_t messages = 0;
  std::size_t large = 0;  // as for LaunchPlan::follow
  bool buffered = false;
  std::atomic<bool> waits_by_itself = false;  // as one with a copy engine does, on a side stream
  std::shared_ptr<exec::Completion> posted;
  std::shared_ptr<exec::Completion> poller;  // in a graph
};

}  // namespace peerheap::ops
