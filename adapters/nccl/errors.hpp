// Inside the drop-in an error is an exception. At its border it becomes a result, and the text of ncclGetLastError.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "abi.hpp"

namespace peerheap_nccl {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

struct Error : std::runtime_error {
  Error(Result code, const std::string& message) : std::runtime_error(message), result(code) {}
  Result result;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Error(Result::invalid_argument, text(parts...));
}

template <class T>
T& need(T* pointer, const char* argument) {
  if (pointer == nullptr) refuse(argument, " is NULL");
  return *pointer;
}

/// Throws the C API's last error, unless the status is a success.
void check(peerheap_status status);

/// Empty if it is not set.
std::string_view variable(const char* name);

/// Makes the exception that is being handled the last error.
Result record_exception() noexcept;

void warn(const std::string& message);

/// Prints a line if NCCL_DEBUG is INFO or above.
void inform(const std::string& message);

}  // namespace peerheap_nccl
