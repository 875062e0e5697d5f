// Waiting inside a kernel for a word that a stream writes, such as one of a progress array.
#pragma once

#include <cstdint>
#include <type_traits>

#include "peerheap/device/detail/wait.hpp"
#include "peerheap/device/group.hpp"
#include "peerheap/device/views.hpp"

namespace peerheap::device {
namespace detail {

template <Group G, class Unsigned>
PEERHEAP_HOST_DEVICE bool wait_for_value(const G& group, const Handle& comm, const Unsigned* word, Unsigned value,
                                         int writer, bool exact) {
  bool ok = true;
  if (group.lane() == 0) {
    PackedCall call = pack_call(Operation::wait_value, exact ? 1 : 0);
    call.word[2] = value;
    const auto ready = [&] {
      const auto ahead = static_cast<std::make_signed_t<Unsigned>>(acquire(word) - value);
      return exact ? ahead == 0 : ahead >= 0;
    };
    ok = admit(comm, Operation::wait_value, writer, 0) && wait_for(comm, call, 0, ready, [&] { return writer; });
    // The copies that follow a failure, here or on a peer, still set their words. The reason comes as an abort.
#if defined(__CUDA_ARCH__)
    const Word failed_peer = comm.here<Signals>()->failed_peer(blockIdx.x + blockIdx.y);
#else
    const Word failed_peer = comm.here<Signals>()->failed_peer();
#endif
    ok = ok && !has_failed(comm) &&
         wait_for(comm, call, 0, [&] { return failed_peer == 0; }, [&] { return static_cast<int>(failed_peer - 1); });
  }
  return group.all(ok);
}

}  // namespace detail

/// Waits until `*word` is at least `value`, across wraparound. Afterwards the whole group sees what the writer's stream
/// did before. Any number of groups may wait for one word. The kernel must leave the multiprocessors free that this
/// earlier work needs.
///
/// Returns false, to every thread, at the communicator's deadline or once it has failed. The data must then not be
/// used.
template <Group G, class Unsigned>
  requires std::is_same_v<Unsigned, std::uint32_t> || std::is_same_v<Unsigned, std::uint64_t>
[[nodiscard]] PEERHEAP_HOST_DEVICE bool wait_value(const G& group, const CommunicatorView& view, const Unsigned* word,
                                                   std::type_identity_t<Unsigned> value) {
  return detail::wait_for_value(group, detail::handle_of(view), word, value, view.rank(), false);
}

}  // namespace peerheap::device
