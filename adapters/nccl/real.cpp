#include "real.hpp"

#include <dlfcn.h>

namespace peerheap_nccl {

void* real_function(const char* name) {
  void* function = nullptr;
  check(peerheap_nccl_function(name, &function));
  return function;
}

std::optional<std::string> why_no_real() {
  if (variable("PEERHEAP_MEMORY") == "host" && variable("PEERHEAP_NCCL_LIBRARY").empty())
    return "NCCL cannot serve the CPU";
  void* function = nullptr;
  if (peerheap_nccl_function("ncclGetVersion", &function) == PEERHEAP_SUCCESS) return std::nullopt;
  return peerheap_last_error()->message;
}

bool is_told_to_pass_on() {
  const std::string_view setting = variable("PEERHEAP_NCCL_PASS_ON");
  if (!setting.empty() && setting != "0" && setting != "1")
    refuse("PEERHEAP_NCCL_PASS_ON is \"", setting, "\", not 0 or 1");
  return setting == "1";
}

bool is_in_real(const void* address) {
  Dl_info caller{};
  Dl_info real{};
  return !why_no_real() && dladdr(address, &caller) != 0 && dladdr(real_function("ncclGetVersion"), &real) != 0 &&
         caller.dli_fbase == real.dli_fbase;
}

std::uint64_t this_machine() {
  std::uint64_t fingerprint = 0;
  check(peerheap_machine_fingerprint(&fingerprint));
  return fingerprint;
}

Result check_real(Result result) {
  if (result == Result::success || result == Result::in_progress) return result;
  throw Error(result, reinterpret_cast<const char* (*)(Handle)>(real_function("ncclGetLastError"))(nullptr));
}

/// By this symbol, peerheap's loader knows not to take this library for NCCL.
extern "C" void peerheapIsDropIn() {}

}  // namespace peerheap_nccl
