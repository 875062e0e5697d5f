// NVIDIA's library, for the communicators that are passed on.
#pragma once

#include <optional>

#include "errors.hpp"

namespace peerheap_nccl {

/// Throws Error if there is no NCCL, or it lacks the function.
void* real_function(const char* name);

/// Why this process has no NCCL that it could use, if it has none. It does not start CUDA.
std::optional<std::string> why_no_real();

/// By PEERHEAP_NCCL_PASS_ON.
bool is_told_to_pass_on();

/// NVIDIA's library calls a few of its own functions by name, and so reaches ours. Those without a communicator to go
/// by tell that from their return address. RTLD_DEEPBIND would also prevent it, but breaks programs that replace
/// malloc.
bool is_in_real(const void* address);

/// What tells this machine from others.
std::uint64_t this_machine();

/// Throws Error with NCCL's own text, unless the call has succeeded or is in progress.
Result check_real(Result result);

template <class... Arguments>
Result call_real(const char* name, Arguments... arguments) {
  return check_real(reinterpret_cast<Result (*)(Arguments...)>(real_function(name))(arguments...));
}

}  // namespace peerheap_nccl
