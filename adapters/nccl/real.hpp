// NVIDIA's library, for the communicators that are passed on.
#pragma once

#include <optional>

#include "errors.hpp"

namespace peerheap_nccl {

/// Throws Error if there is no NCCL, or it lacks the function.
void* real_function(const char* name);

/// Why this process has no NCCL that it could use, if it has none.
std::optional<std::string> why_no_real();

/// What tells this machine from others.
std::uint64_t this_machine();

/// Throws Error with NCCL's own text, unless the call has succeeded or is in progress.
Result check_real(Result result);

template <class... Arguments>
Result call_real(const char* name, Arguments... arguments) {
  return check_real(reinterpret_cast<Result (*)(Arguments...)>(real_function(name))(arguments...));
}

}  // namespace peerheap_nccl
