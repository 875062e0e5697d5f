// Waits of the host that Ctrl-C can end.
#pragma once

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

namespace peerheap_torch {

using Clock = std::chrono::steady_clock;
using Timeout = std::chrono::milliseconds;

inline constexpr Timeout signal_period{20};

/// On the main thread, runs Python's pending signal handlers, and gives what one has raised. It takes the GIL.
std::exception_ptr run_signal_handlers();

/// Lets go of the GIL while it lives, if this thread has it. PyTorch keeps it in some calls that wait.
class GilRelease {
 public:
  GilRelease();
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease();

 private:
  void* state_;
};

inline void check_signals() {
  if (const auto raised = run_signal_handlers()) std::rethrow_exception(raised);
}

/// Returns false at the deadline.
template <class Ready>
bool poll_until(const Ready& ready, Clock::time_point deadline = Clock::time_point::max()) {
  if (ready()) return true;
  const auto start = Clock::now();
  for (auto last_check = start; !ready();) {
    const auto now = Clock::now();
    if (now > deadline) return false;
    if (now > last_check + signal_period) {
      last_check = now;
      check_signals();
    }
    std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 8, Timeout(1)));
  }
  return true;
}

}  // namespace peerheap_torch
