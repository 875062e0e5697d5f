// NCCL's allocator, and its two kinds of registration.
//
// peerheap's collectives take any memory. A window lets them read and write the peers' arrays directly, if it is a
// whole allocation of ncclMemAlloc's on all ranks. Any other window, and any ncclCommRegister, needs nothing done.
#include <algorithm>

#include "entry.hpp"

namespace peerheap_nccl {
namespace {

struct Allocations {
  [[nodiscard]] bool has(void* block, std::size_t bytes) {
    const std::scoped_lock lock(mutex);
    const auto found = sizes.find(block);
    return found != sizes.end() && found->second == bytes;
  }

  bool remove(void* block) {
    const std::scoped_lock lock(mutex);
    return sizes.erase(block) != 0;
  }

  std::mutex mutex;
  std::map<void*, std::size_t> sizes;
};

std::atomic<std::uintptr_t> registrations = 0;
std::atomic<bool> real_has_allocated = false;

/// Collective. All ranks get the same answer.
bool make_symmetric(const Comm& comm, void* data, std::size_t bytes) {
  const bool is_whole = immortal<Allocations>().has(data, bytes);
  const peerheap_status status = peerheap_make_symmetric(comm.core(), is_whole ? data : nullptr, bytes);
  if (status == PEERHEAP_SUCCESS) return true;
  if (status != PEERHEAP_INVALID_ARGUMENT && status != PEERHEAP_MISMATCH) check(status);
  check(peerheap_comm_check(comm.core()));
  inform(text("rank ", comm.rank(),
              " uses a window as ordinary memory, since it is not one whole allocation of ncclMemAlloc's of one size "
              "on every rank"));
  return false;
}

Result register_window(Comm& comm, void* data, std::size_t bytes, Window& window, int flags) {
  (void)comm.usable_core();
  if (data == nullptr || bytes == 0) refuse("a window needs memory, and buff is NULL or size is 0");
  window = handle_for<Window>(++registrations);
  return submit_set_up({comm.shared_from_this(), [=, &comm] {
                          const bool is_symmetric =
                              (flags & symmetric_window) != 0 && make_symmetric(comm, data, bytes);
                          const std::scoped_lock lock(comm.mutex);
                          comm.windows[window] = {data, is_symmetric};
                        }});
}

/// Needs the lock.
Registration registration_of(const Comm& comm, Window window) {
  const auto found = comm.windows.find(window);
  if (found == comm.windows.end()) refuse("win is no window of this communicator");
  return found->second;
}

void deregister_window(Comm& comm, Window window) {
  comm.check_ready();
  const std::scoped_lock lock(comm.mutex);
  const Registration ended = registration_of(comm, window);
  comm.windows.erase(window);
  const bool is_last = std::ranges::none_of(comm.windows, [&](const auto& other) { return other.second == ended; });
  if (ended.is_symmetric && is_last) check(peerheap_make_ordinary(comm.core(), ended.data));
}

}  // namespace

extern "C" {

Result ncclMemAlloc(void** block, std::size_t bytes) {
  return guarded([&, caller = __builtin_return_address(0)] {
    if (is_in_real(caller) || is_told_to_pass_on()) {
      real_has_allocated = true;
      return (void)call_real("ncclMemAlloc", block, bytes);
    }
    need(block, "ptr") = nullptr;
    if (bytes == 0) return;
    check(peerheap_allocate_block(current_gpu(), bytes, block));
    auto& allocations = immortal<Allocations>();
    const std::scoped_lock lock(allocations.mutex);
    allocations.sizes[*block] = bytes;
  });
}

Result ncclMemFree(void* block) {
  return guarded([&] {
    if (block == nullptr || immortal<Allocations>().remove(block)) return peerheap_free_block(block);
    if (!real_has_allocated) refuse("ptr is not from ncclMemAlloc, or has been freed");
    call_real("ncclMemFree", block);
  });
}

Result ncclCommRegister(Handle comm, void* data, std::size_t bytes, void** registration) {
  return entry<ncclCommRegister>(__func__, comm, data, bytes, registration).query([&](Comm& /*it*/) {
    need(registration, "handle") = handle_for<void*>(++registrations);
  });
}

Result ncclCommDeregister(Handle comm, void* registration) {
  return entry<ncclCommDeregister>(__func__, comm, registration).query([&](Comm& /*it*/) {
    if (registration != nullptr && !is_ours(registration)) refuse("handle is not from ncclCommRegister");
  });
}

Result ncclCommWindowRegister(Handle comm, void* data, std::size_t bytes, Window* window, int flags) {
  return entry<ncclCommWindowRegister>(__func__, comm, data, bytes, window, flags).run([&](Comm& it) {
    return register_window(it, data, bytes, need(window, "win"), flags);
  });
}

Result ncclCommWindowDeregister(Handle comm, Window window) {
  return entry<ncclCommWindowDeregister>(__func__, comm, window).query([&](Comm& it) {
    if (window != nullptr) deregister_window(it, window);
  });
}

Result ncclWinGetUserPtr(Handle comm, Window window, void** data) {
  return entry<ncclWinGetUserPtr>(__func__, comm, window, data).query([&](Comm& it) {
    const std::scoped_lock lock(it.mutex);
    need(data, "outUserPtr") = registration_of(it, window).data;
  });
}
}

}  // namespace peerheap_nccl
