#include "errors.hpp"

#include <strings.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace peerheap_nccl {
namespace {

using Message = std::array<char, 4096>;

// As in NCCL there is one for the process, since a watchdog's thread asks about the calls of others.
std::mutex last_error_mutex;
Message last_error{};

bool debug_level_is(const char* level) { return strcasecmp(std::string(variable("NCCL_DEBUG")).c_str(), level) == 0; }
bool informs() { return debug_level_is("INFO") || debug_level_is("TRACE"); }

/// Programs from before NCCL had a code for a timeout would not know it.
Result result_of(peerheap_status status) {
  switch (status) {
    case PEERHEAP_TIMEOUT:
    case PEERHEAP_PEER_LOST: return Result::remote_error;
    case PEERHEAP_MISMATCH: return Result::invalid_usage;
    case PEERHEAP_INVALID_ARGUMENT: return Result::invalid_argument;
    default: return Result::system_error;
  }
}

void store_last_error(std::string_view message) noexcept {
  const std::scoped_lock lock(last_error_mutex);
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
}

}  // namespace

void check(peerheap_status status) {
  if (status != PEERHEAP_SUCCESS) throw Error(result_of(status), text("peerheap: ", peerheap_last_error()->message));
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  return value != nullptr ? value : "";
}

Result record_exception() noexcept {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
  try {
    throw;
  } catch (const std::exception& error) {
    const auto* known = dynamic_cast<const Error*>(&error);
    const Result result = known != nullptr ? known->result : Result::system_error;
    store_last_error(error.what());
    const bool is_refusal = result == Result::invalid_argument || result == Result::invalid_usage;
    if (is_refusal && (informs() || debug_level_is("WARN"))) (void)std::fprintf(stderr, "NCCL WARN %s\n", error.what());
    return result;
  } catch (...) {
    return Result::internal_error;
  }
}

void warn(const std::string& message) { (void)std::fprintf(stderr, "peerheap: warning: %s\n", message.c_str()); }

void inform(const std::string& message) {
  if (informs()) (void)std::fprintf(stderr, "NCCL INFO peerheap: %s\n", message.c_str());
}

extern "C" {

const char* ncclGetLastError(Handle /*comm*/) {
  thread_local Message copy;
  const std::scoped_lock lock(last_error_mutex);
  copy = last_error;
  return copy.data();
}

const char* ncclGetErrorString(Result result) {
  switch (result) {
    case Result::success: return "no error";
    case Result::unhandled_cuda_error: return "unhandled cuda error (ncclGetLastError says which)";
    case Result::system_error: return "unhandled system error (ncclGetLastError says which)";
    case Result::internal_error: return "internal error";
    case Result::invalid_argument: return "invalid argument (ncclGetLastError or NCCL_DEBUG=WARN says which)";
    case Result::invalid_usage: return "invalid usage (ncclGetLastError or NCCL_DEBUG=WARN says why)";
    case Result::remote_error: return "a remote rank died, left or was late, or the network failed";
    case Result::in_progress: return "operation in progress";
    case Result::timeout: return "timeout";
  }
  return "unknown result code";
}
}

}  // namespace peerheap_nccl
