// peerheap._core. It is private: the package's Python code gives it its names, defaults and documentation.
#include "failures.hpp"
#include "helpers.hpp"
#include "peerheap/version.hpp"
#include "rank.hpp"
#include "view.hpp"

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace peerheap::python;
  const auto fetch = [](const char* from, const char* name) {
    return nb::object(nb::module_::import_(from).attr(name)).release();
  };
  helpers() = {.shortcuts = fetch("peerheap._arrays", "shortcuts"),
               .export_array = fetch("peerheap._arrays", "export"),
               .is_neg = PyUnicode_InternFromString("is_neg"),
               .make_error = fetch("peerheap._errors", "make")};
  nb::set_leak_warnings(false);  // objects that are alive at exit are no fault
  module.def("version", &peerheap::version);
  module.def("leave_when_python_ends", [] { Py_AtExit(&peerheap::runtime::abandon_open_ranks); });
  module.def("skip_finishing_at_exit", &peerheap::runtime::skip_finishing_at_exit);
  module.def(
      "fail_at_exit",
      [](const nb::bytes& message) {
        peerheap::runtime::fail_at_exit({peerheap::bootstrap::Failure::Kind::other, message.c_str()},
                                        /*is_death=*/false);
      },
      nb::arg("message"));
  module.def(
      "note_refusal", [](const nb::bytes& message) { peerheap::bootstrap::note_refusal(message.c_str()); },
      nb::arg("message"));
  Failures::bind(module);
  View::bind(module);
  RankClass rank(module, "Rank");
  bind_life(module, rank);
  bind_devices(module);
  bind_memory(rank);
  bind_operations(rank);
  bind_messages(module, rank);
  bind_collectives(rank);
  bind_progress(rank);
  bind_layers(rank);
  bind_symmetric(rank);
  bind_experts(module, rank);
  bind_halo(module, rank);
  bind_kernel_handle(module, rank);
}
