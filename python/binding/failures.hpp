// The library's errors as Python's exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "bootstrap/failure.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::python {

/// Carries failures from the library's threads to a thread of Python's, which calls the user's handler. So no thread of
/// the library ever waits for the GIL or runs the garbage collector, and the handler may use the communicator.
class Failures {
 public:
  /// For CommunicatorOptions::on_error. Call it once: the queue ends when the last copy of the result is gone.
  [[nodiscard]] std::function<void(const Error&)> handler() const;

  /// Waits for the next failure. Gives None at the end of the queue.
  [[nodiscard]] nanobind::object next() const;

  /// Whether the handler has returned from every failure so far.
  [[nodiscard]] bool handled() const;

  /// Also has errors translated.
  static void bind(nanobind::module_& module);

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<bootstrap::Failure> failures;
    bool handling = false;
    bool ended = false;
  };

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

}  // namespace peerheap::python
