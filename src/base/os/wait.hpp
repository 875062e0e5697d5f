// Waits of the host.
#pragma once

#include <chrono>

#include "base/os/interrupt.hpp"
#include "peerheap/device/detail/wait.hpp"

namespace peerheap::os {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

/// For conditions that local work brings about. That work has deadlines of its own.
template <class Done>
void poll_until(Done done) {
  for (device::detail::Backoff backoff; !done();) backoff.pause();
}

/// Whether `done` came true before the thread was interrupted.
template <class Done>
bool poll_unless_interrupted(Done done) {
  for (device::detail::Backoff backoff; !done();) {
    if (backoff.pause() && interrupted()) return false;
  }
  return true;
}

/// For a wait that cannot be left. Whoever interrupts it must bring `done` about, by failing the communicator.
template <class Done>
void poll_to_the_end(Done done) {
  if (!poll_unless_interrupted(done)) poll_until(done);
}

/// Whether `done` came true within `wait_limit`.
template <class Done>
bool poll_for(Duration wait_limit, Done done) {
  const auto deadline = Clock::now() + wait_limit;
  bool result = false;
  poll_until([&] {
    result = done();
    return result || Clock::now() >= deadline;
  });
  return result;
}

}  // namespace peerheap::os
