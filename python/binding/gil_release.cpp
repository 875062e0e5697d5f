#include "gil_release.hpp"

#include <unistd.h>

namespace peerheap::python {

namespace {

/// While the interpreter shuts down, Python before 3.14 ends a daemon thread that asks for the GIL by unwinding it,
/// which would abort the process in the first destructor. Later versions park the thread, and so does this.
template <class Call>
auto or_park(const Call& call) noexcept {
  try {
    return call();
  } catch (...) {
    for (;;) ::pause();
  }
}

}  // namespace

bool on_main_thread() noexcept { return ::gettid() == ::getpid(); }

nanobind::object call_python(nanobind::handle function, const nanobind::tuple& arguments) {
  PyObject* result = or_park([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

void GilRelease::lock() noexcept {
  or_park([this] { PyEval_RestoreThread(state_); });
}

bool GilRelease::handle_signals(bool& running) noexcept {
  if (!on_main_thread()) return false;
  lock();
  running = true;
  const bool raised = PyErr_CheckSignals() != 0;
  running = false;
  state_ = PyEval_SaveThread();
  return raised;
}

}  // namespace peerheap::python
