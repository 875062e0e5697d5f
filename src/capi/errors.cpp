#include <array>
#include <new>
#include <string_view>

#include "base/text.hpp"
#include "capi/call.hpp"

namespace peerheap::capi {
namespace {

// It allocates nothing and has no destructor, so it also works out of memory and in exit handlers.
struct LastError {
  peerheap_error error{PEERHEAP_SUCCESS, -1, 0, "", ""};
  std::array<char, 4096> message{};
  std::array<char, 64> operation{};
};

thread_local LastError last_error;

const char* copy_text(std::string_view from, std::span<char> to) {
  to[from.copy(to.data(), to.size() - 1)] = '\0';
  return to.data();
}

peerheap_status record(const peerheap_error& error) {
  last_error.error = {error.status, error.rank, error.sequence, copy_text(error.message, last_error.message),
                      copy_text(error.operation, last_error.operation)};
  return error.status;
}

peerheap_status status_of(const Error& error) {
  if (dynamic_cast<const Timeout*>(&error) != nullptr) return PEERHEAP_TIMEOUT;
  if (dynamic_cast<const PeerLost*>(&error) != nullptr) return PEERHEAP_PEER_LOST;
  if (dynamic_cast<const Mismatch*>(&error) != nullptr) return PEERHEAP_MISMATCH;
  if (dynamic_cast<const InvalidArgument*>(&error) != nullptr) return PEERHEAP_INVALID_ARGUMENT;
  if (dynamic_cast<const OutOfMemory*>(&error) != nullptr) return PEERHEAP_OUT_OF_MEMORY;
  return PEERHEAP_SYSTEM_ERROR;
}

}  // namespace

peerheap_error view_of(const Error& error) noexcept {
  return {status_of(error), error.rank(), error.sequence(), error.what(), error.operation().c_str()};
}

peerheap_status record_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(view_of(error));
  } catch (const std::bad_alloc&) {
    return record({PEERHEAP_OUT_OF_MEMORY, -1, 0, "the host is out of memory", ""});
  } catch (const std::exception& error) {
    return record({PEERHEAP_SYSTEM_ERROR, -1, 0, error.what(), ""});
  } catch (...) {
    return record({PEERHEAP_SYSTEM_ERROR, -1, 0, "a callback threw something that is no std::exception", ""});
  }
}

void Call::refuse(const char* argument, const char* fault) const {
  throw InvalidArgument(text(function_, ": ", argument, ' ', fault));
}

extern "C" const peerheap_error* peerheap_last_error() { return &last_error.error; }

}  // namespace peerheap::capi
