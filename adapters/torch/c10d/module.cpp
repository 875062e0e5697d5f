// The back end's Python module. Python sets groups up and closes them, and has no part in their calls.
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "backend.hpp"

// As PyTorch declares it, in a header that takes long to compile.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace peerheap_torch {
namespace {

namespace py = pybind11;

/// An owner that any thread may drop. After Python's end it leaks.
std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* it) {
            if (Py_IsInitialized() == 0) return;  // a forked child has no `begin_python_exit`
            run_before_python_exits([it] {
              const py::gil_scoped_acquire gil;
              delete it;
            });
          }};
}

class PythonMembers final : public Members {
 public:
  explicit PythonMembers(py::object members) : members_(share(std::move(members))) {}

  [[nodiscard]] py::object object() const { return *members_; }

  std::shared_ptr<Runner> join(c10::Device device) override {
    const auto transport = transport_on(device);
    return device.is_cuda() ? make_gpu_runner(transport) : make_cpu_runner(transport);
  }

  c10::intrusive_ptr<c10d::Backend> subgroup(const c10::intrusive_ptr<c10d::Store>& store, const std::string& name,
                                             int rank, int size, Timeout timeout) override {
    const py::gil_scoped_acquire gil;
    return members_->attr("subgroup")(store, name, rank, size, timeout).cast<c10::intrusive_ptr<c10d::Backend>>();
  }

  void close(Leaving how) override {
    const py::gil_scoped_acquire gil;
    members_->attr("close")(py::arg("waits") = how != Leaving::at_once, py::arg("reports") = how == Leaving::in_order);
  }

 private:
  std::shared_ptr<Transport> transport_on(c10::Device device) {
    const py::gil_scoped_acquire gil;
    const py::object joined = members_->attr("transport")(device.str());
    if (!py::isinstance<py::capsule>(joined))
      return make_gloo_transport(joined.cast<c10::intrusive_ptr<c10d::Backend>>());
    return make_peerheap_transport(joined.cast<py::capsule>().get_pointer<peerheap_comm>(), members_,
                                   members_->attr("cpu_threads").cast<int>());
  }

  std::shared_ptr<py::object> members_;
};

const char* class_of(peerheap_status status) {
  switch (status) {
    case PEERHEAP_TIMEOUT: return "Timeout";
    case PEERHEAP_PEER_LOST: return "PeerLost";
    case PEERHEAP_MISMATCH: return "Mismatch";
    case PEERHEAP_INVALID_ARGUMENT: return "InvalidArgument";
    case PEERHEAP_OUT_OF_MEMORY: return "OutOfMemory";
    default: return "Error";
  }
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param): pybind11's signature
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const py::bytes message(error.what());
    if (error.status == PEERHEAP_INVALID_ARGUMENT) py::module_::import("peerheap._core").attr("note_refusal")(message);
    const py::object exception =
        py::module_::import("peerheap.torch._distributed.errors")
            .attr("make")(class_of(error.status), message, error.rank, error.operation, error.sequence);
    py::set_error(py::type::handle_of(exception), exception);
  }
}

}  // namespace

GilRelease::GilRelease() : state_(PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr) {}

GilRelease::~GilRelease() {
  if (state_ != nullptr) PyEval_RestoreThread(static_cast<PyThreadState*>(state_));
}

std::exception_ptr run_signal_handlers() {
  if (::gettid() != ::getpid()) return nullptr;
  const py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0 ? std::make_exception_ptr(py::error_already_set()) : nullptr;
}

PYBIND11_MODULE(peerheap_c10d, module) {  // NOLINT: the macro's own code
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::register_exception_translator(&translate);  // for PyTorch's own bindings too, through which the calls come

  py::class_<Backend::Options, c10d::Backend::Options, c10::intrusive_ptr<Backend::Options>>(module, "Options")
      .def("__deepcopy__",
           [](const Backend::Options& it, py::handle) { return c10::make_intrusive<Backend::Options>(it); });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](py::object members, int rank, int size, Timeout timeout) {
        return c10::make_intrusive<Backend>(std::make_unique<PythonMembers>(std::move(members)), rank, size, timeout);
      }))
      .def_property_readonly("members",
                             [](const Backend& it) { return static_cast<PythonMembers&>(it.members()).object(); })
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def(
          "connect", [](Backend& it, const std::string& device) { it.runner_on("init", c10::Device(device)); },
          WithoutGil())
      // PyTorch calls these two on NCCL's and Gloo's back ends.
      .def("_set_default_timeout", &Backend::setTimeout, WithoutGil())
      .def("perform_nocolor_split", [](const Backend&, py::handle) {});

  // `isinstance` asks an object for its `__class__`, which a class that exists already can only be given this way.
  module.def("pass_for", [](const py::type& other) {
    auto* own = reinterpret_cast<PyTypeObject*>(py::type::of<Backend>().ptr());
    py::reinterpret_borrow<py::dict>(own->tp_dict)["__class__"] = other;
    PyType_Modified(own);
  });
  module.def(
      "drain",
      [] {
        drain_cpu_runners();
        finish_gloo_sends();
        flush_watcher();
      },
      WithoutGil());
  module.def("stop", &begin_python_exit, WithoutGil());
  module.def("unheard_failures", [] {
    py::list messages;
    for (const std::string& message : unheard_failures()) messages.append(py::bytes(message));
    return messages;
  });
}

}  // namespace peerheap_torch
