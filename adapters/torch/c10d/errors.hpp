// The C API's errors as exceptions. module.cpp turns them into peerheap's Python exceptions.
#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>
#include <string>

#include "peerheap/peerheap.h"

namespace peerheap_torch {

struct Error : std::runtime_error {
  explicit Error(const peerheap_error& error)
      : std::runtime_error(error.message),
        status(error.status),
        rank(error.rank),
        sequence(error.sequence),
        operation(error.operation) {}

  peerheap_status status;
  int rank;
  std::uint64_t sequence;
  std::string operation;
};

inline void check_status(peerheap_status status) {
  if (status != PEERHEAP_SUCCESS) throw Error(*peerheap_last_error());
}

template <class... Parts>
Error make_error(peerheap_status status, const char* operation, const Parts&... parts) {
  return Error({status, -1, 0, c10::str(operation, ": ", parts...).c_str(), operation});
}

template <class... Parts>
[[noreturn]] void refuse(const char* operation, const Parts&... parts) {
  throw make_error(PEERHEAP_INVALID_ARGUMENT, operation, parts...);
}

}  // namespace peerheap_torch
