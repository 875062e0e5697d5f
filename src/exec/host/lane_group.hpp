#pragma once

#include <array>
#include <atomic>

#include "kernel/kernel.hpp"

namespace peerheap::exec {

/// What the CPU threads of one block share: a barrier with a vote, and some memory.
class LaneBarrier {
 public:
  bool all(int lanes, bool vote) {
    const unsigned round = round_.load(std::memory_order_relaxed);
    if (!vote) against_.store(true, std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == lanes) {
      outcome_ = !against_.exchange(false, std::memory_order_relaxed);
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
    } else {
      for (device::detail::Backoff backoff; round_.load(std::memory_order_acquire) == round;) backoff.pause();
    }
    return outcome_;
  }

  kernel::Word first(int lane, int lanes, kernel::Word offer) {
    offers_.at(static_cast<std::size_t>(lane)) = offer;
    all(lanes, true);
    offer = kernel::no_offer;
    for (auto each = static_cast<std::size_t>(lanes); each-- > 0;) {
      if (offers_.at(each) != kernel::no_offer) offer = offers_.at(each);
    }
    all(lanes, true);
    return offer;
  }

  [[nodiscard]] std::byte* shared() { return shared_.data(); }

 private:
  alignas(16) std::array<std::byte, kernel::shared_limit> shared_;
  std::array<kernel::Word, 4> offers_{};
  std::atomic<int> arrived_ = 0;
  std::atomic<unsigned> round_ = 0;
  std::atomic<bool> against_ = false;
  bool outcome_ = false;
};

/// A block on the CPU. It has one lane, except in tests, where more lanes expose the races that a GPU block would have.
class LaneGroup {
 public:
  LaneGroup(int lane, int size, LaneBarrier& barrier) : lane_(lane), size_(size), barrier_(&barrier) {}

  [[nodiscard]] int lane() const { return lane_; }
  [[nodiscard]] int size() const { return size_; }
  void sync() const { (void)all(true); }
  [[nodiscard]] bool all(bool vote) const { return size_ == 1 ? vote : barrier_->all(size_, vote); }
  [[nodiscard]] kernel::Word first(kernel::Word offer, int lanes) const {
    return lanes == 1 ? offer : barrier_->first(lane_, lanes, offer);
  }

  template <class T>
  [[nodiscard]] T& shared() const {
    static_assert(sizeof(T) <= kernel::shared_limit);
    return *reinterpret_cast<T*>(barrier_->shared());
  }

 private:
  int lane_;
  int size_;
  LaneBarrier* barrier_;
};

}  // namespace peerheap::exec
