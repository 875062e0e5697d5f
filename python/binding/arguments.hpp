// Plain arguments, with errors that name them. nanobind's own would only list the signature.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>

#include "base/algorithms.hpp"
#include "base/text.hpp"
#include "bootstrap/waits.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::python {

namespace nb = nanobind;

template <class... Parts>
[[noreturn]] void refuse(const char* operation, const Parts&... parts) {
  throw InvalidArgument(text(operation, ": ", parts...), -1, operation);
}

[[noreturn]] inline void refuse_type(const char* operation, const char* name, nb::handle value, const char* wanted) {
  const std::string message = text(operation, ": ", name, " must be ", wanted, ", not ", nb::inst_name(value).c_str());
  bootstrap::note_refusal(message);
  throw nb::type_error(message.c_str());
}

template <class Integer = int>
Integer to_integer(const char* operation, const char* name, nb::handle value) {
  const auto index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
    refuse_type(operation, name, value, "an integer");
  }
  Integer number = 0;
  if (!nb::try_cast(index, number)) refuse(operation, name, " is out of range: ", nb::repr(index).c_str());
  return number;
}

/// The value of that name in the enum's table.
template <class Enum>
Enum to_choice(const char* operation, const char* name, nb::handle value) {
  if (std::string_view given; nb::try_cast(value, given)) {
    for (const auto& row : table_of<Enum>) {
      if (given == row.name) return row.value;
    }
  }
  std::string names;
  for (const auto& row : table_of<Enum>) names += text(names.empty() ? "'" : ", '", row.name, '\'');
  refuse(operation, name, " is ", nb::repr(value).c_str(), ", and must be one of ", names);
}

}  // namespace peerheap::python
