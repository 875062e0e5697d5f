#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "exec/executor.hpp"
#include "ops/p2p/device/state.hpp"

namespace peerheap::ops {

/// What the kernels and the host keep for each message of a call.
struct Records {
  kernel::p2p::Op* ops;
  kernel::p2p::Outcome* outcomes;

  [[nodiscard]] bool has_pending(std::size_t messages) const {
    return std::any_of(outcomes, outcomes + messages, [](const kernel::p2p::Outcome& it) {
      return kernel::load<kernel::Order::synchronizing>(&it.pending) != 0;
    });
  }
};

/// Thread-safe.
class RecordPool {
 public:
  /// It starts with enough for most programs, so that they never allocate.
  explicit RecordPool(exec::Executor& executor);

  /// Drop them only once no launch can use them any more. That makes no CUDA call, and they may outlive the pool.
  std::shared_ptr<const Records> take(std::size_t messages);

 private:
  struct Shelf {
    std::mutex mutex;
    std::array<std::vector<Records>, 32> spare;  // for each power of two
    std::vector<std::shared_ptr<std::byte>> pages;
  };

  void add_page(std::size_t messages);

  exec::Executor& executor_;
  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
  std::mutex mutex_;
  Records unused_{};
  std::size_t left_ = 0;
  std::size_t total_ = 0;
};

}  // namespace peerheap::ops
