#include "python_exit.hpp"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <atomic>

#include "waiting.hpp"

namespace peerheap_torch {
namespace {

/// After a crash, a callback may be waiting for a peer that in turn waits for this process to end.
constexpr std::chrono::seconds patience{5};

std::atomic<bool> exiting = false;
std::atomic<int> running = 0;

}  // namespace

bool run_before_python_exits(const std::function<void()>& work) {
  ++running;  // before the test, so that either this thread sees `exiting` or the exit sees this thread
  const auto leave = c10::make_scope_exit([] { --running; });
  if (exiting) return false;
  work();
  return true;
}

void run_or_park(const std::function<void()>& work) {
  if (run_before_python_exits(work)) return;
  for (;;) ::pause();
}

void begin_python_exit() {
  exiting = true;
  poll_until([] { return running == 0; }, Clock::now() + patience);
}

bool python_is_exiting() { return exiting; }

}  // namespace peerheap_torch
