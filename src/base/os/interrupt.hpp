// How a language binding gets a thread out of a long wait, as Python must on Ctrl-C.
#pragma once

#include <chrono>
#include <functional>

namespace peerheap::os {

inline constexpr std::chrono::milliseconds interrupt_period{20};

/// While one lives, the waits of its thread ask `should_stop` once a period. Short waits never ask. They may nest.
class Interruptible {
 public:
  explicit Interruptible(std::function<bool()> should_stop) noexcept;
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

 private:
  friend bool interrupted() noexcept;
  std::function<bool()> should_stop_;
  Interruptible* outer_;
  std::chrono::steady_clock::time_point next_{};
  bool stopped_ = false;
};

/// Whether this thread's wait should end. Once true, it stays so. It may run the user's code, so hold no lock that
/// another communicator needs.
bool interrupted() noexcept;

}  // namespace peerheap::os
