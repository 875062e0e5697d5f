#include "real.hpp"

#include "comm.hpp"

namespace peerheap_nccl {

void* real_function(const char* name) {
  void* function = nullptr;
  check(peerheap_nccl_function(name, &function));
  return function;
}

std::optional<std::string> why_no_real() {
  if (current_gpu() < 0 && variable("PEERHEAP_NCCL_LIBRARY").empty()) return "NCCL cannot serve the CPU";
  void* function = nullptr;
  if (peerheap_nccl_function("ncclGetVersion", &function) == PEERHEAP_SUCCESS) return std::nullopt;
  return peerheap_last_error()->message;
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
