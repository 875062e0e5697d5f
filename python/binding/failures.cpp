#include "failures.hpp"

#include <nanobind/stl/string.h>

#include <optional>

#include "gil_release.hpp"
#include "helpers.hpp"

namespace peerheap::python {
namespace {

namespace nb = nanobind;
using bootstrap::Failure;

const char* class_name(Failure::Kind kind) {
  switch (kind) {
    case Failure::Kind::timeout: return "Timeout";
    case Failure::Kind::peer_lost: return "PeerLost";
    case Failure::Kind::mismatch: return "Mismatch";
    case Failure::Kind::invalid_argument: return "InvalidArgument";
    case Failure::Kind::out_of_memory: return "OutOfMemory";
    default: return "Error";
  }
}

nb::object to_exception(const Failure& failure) {
  // As bytes, since a message may quote an environment variable that is not UTF-8.
  return call_python(helpers().make_error,
                     nb::make_tuple(class_name(failure.kind), nb::bytes(failure.message.data(), failure.message.size()),
                                    failure.rank, failure.operation, failure.sequence));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    try {
      const nb::object exception = to_exception(Failure::of(error));
      PyErr_SetObject(exception.type().ptr(), exception.ptr());
    } catch (nb::python_error& raised) {
      raised.restore();  // such as a KeyboardInterrupt that was pending
    }
  }
}

}  // namespace

std::function<void(const Error&)> Failures::handler() const {
  const std::shared_ptr<Queue> writer(queue_.get(), [queue = queue_](Queue*) {
    const std::scoped_lock lock(queue->mutex);
    queue->ended = true;
    queue->changed.notify_all();
  });
  return [writer](const Error& error) {
    const std::scoped_lock lock(writer->mutex);
    writer->failures.push_back(Failure::of(error));
    writer->changed.notify_all();
  };
}

nb::object Failures::next() const {
  std::optional<Failure> failure;
  run_without_gil([&] {
    std::unique_lock lock(queue_->mutex);
    queue_->handling = false;
    queue_->changed.wait(lock, [&] { return queue_->ended || !queue_->failures.empty(); });
    if (queue_->failures.empty()) return;
    queue_->handling = true;
    failure = std::move(queue_->failures.front());
    queue_->failures.pop_front();
  });
  return failure ? to_exception(*failure) : nb::none();
}

bool Failures::handled() const {
  const std::scoped_lock lock(queue_->mutex);
  return queue_->failures.empty() && !queue_->handling;
}

void Failures::bind(nb::module_& module) {
  nb::register_exception_translator(&translate);
  nb::class_<Failures>(module, "Failures")
      .def(nb::init<>())
      .def("handled", &Failures::handled)
      .def("next", &Failures::next, nb::sig("def next(self) -> peerheap._errors.Error | None"));
}

}  // namespace peerheap::python
