#pragma once

#include <nanobind/nanobind.h>

namespace peerheap::python {

/// What the extension uses of the package's Python code. Set once, at import, and never released, so that it is still
/// there while the interpreter shuts down.
struct Helpers {
  nanobind::handle shortcuts;     // _arrays.shortcuts
  nanobind::handle export_array;  // _arrays.export
  nanobind::handle is_neg;        // that name, interned
  nanobind::handle make_error;    // _errors.make
};

inline Helpers& helpers() {
  static Helpers instance;
  return instance;
}

}  // namespace peerheap::python
