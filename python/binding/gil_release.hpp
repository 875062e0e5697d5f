// Calls that may block: they run without the GIL, and let Python's signal handlers run while they wait.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>

#include "base/os/interrupt.hpp"

namespace peerheap::python {

/// Python runs signal handlers on this thread alone.
bool on_main_thread() noexcept;

/// Calls Python code. Use it instead of nanobind's call, which crashes if the interpreter ends the thread meanwhile.
nanobind::object call_python(nanobind::handle function, const nanobind::tuple& arguments);

/// Lets go of the GIL for as long as it lives.
class GilRelease {
 public:
  GilRelease() noexcept : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease() { lock(); }

  /// Runs the handlers of pending signals, with `running` set. Returns true, with the exception set, if one raised.
  bool handle_signals(bool& running) noexcept;

 private:
  void lock() noexcept;
  PyThreadState* state_;
};

/// If a signal handler raises, `on_interrupt` is called without the GIL, the library's waits end, and that exception is
/// thrown in place of the outcome of `work`.
template <class Work, class OnInterrupt>
void run_without_gil(const Work& work, bool& in_handler, const OnInterrupt& on_interrupt) {
  std::exception_ptr thrown;
  {
    GilRelease released;
    const auto should_stop = [&] {
      const bool raised = released.handle_signals(in_handler);
      if (raised) on_interrupt();
      return raised;
    };
    const os::Interruptible scope(std::cref(should_stop));
    try {
      work();
    } catch (...) {
      thrown = std::current_exception();
    }
  }
  if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
  if (thrown) std::rethrow_exception(thrown);
}

template <class Work>
void run_without_gil(const Work& work) {
  bool in_handler = false;
  run_without_gil(work, in_handler, [] {});
}

}  // namespace peerheap::python
