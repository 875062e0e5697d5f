#include "unlocked.hpp"

#include <unistd.h>

namespace peerheap::python {

bool on_main_thread() noexcept { return ::gettid() == ::getpid(); }

void Unlocked::lock() noexcept {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // While the interpreter shuts down, Python before 3.14 ends a daemon thread that asks for the GIL by unwinding it,
    // which would abort the process in the first destructor. Later versions park the thread, and so does this.
    for (;;) ::pause();
  }
}

bool Unlocked::handle_signals(bool& running) noexcept {
  if (!on_main_thread()) return false;
  lock();
  running = true;
  const bool raised = PyErr_CheckSignals() != 0;
  running = false;
  state_ = PyEval_SaveThread();
  return raised;
}

}  // namespace peerheap::python
