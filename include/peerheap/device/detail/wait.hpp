// The library's one wait loop, and how a kernel reports that it gave up.
#pragma once

#include <sched.h>

#include <cstdint>
#include <ctime>

#include "peerheap/device/detail/atomics.hpp"
#include "peerheap/device/detail/state.hpp"

namespace peerheap::device::detail {

PEERHEAP_HOST_DEVICE std::uint64_t nanoseconds() {
#if defined(__CUDA_ARCH__)
  return ptx::nanoseconds();
#else
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (static_cast<std::uint64_t>(now.tv_sec) * 1'000'000'000) + static_cast<std::uint64_t>(now.tv_nsec);
#endif
}

/// Paces a polling loop. A short wait costs nothing but the polls; a long one gives the processor to others.
class Backoff {
 public:
  /// Call between polls. Returns true when it is time to look at the clock and for a failure.
  PEERHEAP_HOST_DEVICE bool pause([[maybe_unused]] std::uint32_t gpu_pause_ns = 0) {
#if defined(__CUDA_ARCH__)
    if (start_ != 0 || gpu_pause_ns != 0) __nanosleep(gpu_pause_ns + (start_ != 0 ? 256 : 0));
    if (++polls_ % 1024 != 0) return false;
#else
    if (polls_ < 128) {
      ++polls_;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
      return false;
    }
    if (const std::uint64_t waited = waited_ns(); waited < 1'000'000) {
      sched_yield();
    } else {
      const timespec nap{0, static_cast<long>(waited < 16'000'000 ? waited / 16 : 1'000'000)};
      nanosleep(&nap, nullptr);
    }
#endif
    return true;
  }

  /// The time since this was first asked.
  PEERHEAP_HOST_DEVICE std::uint64_t waited_ns() {
    const std::uint64_t now = nanoseconds();
    if (start_ == 0 || now < start_) start_ = now;  // a GPU's timer can be set back
    return now - start_;
  }

 private:
  std::uint32_t polls_ = 0;
  std::uint64_t start_ = 0;
};

/// On a GPU this knows only of kernels that have given up. The host's word lies across PCIe, and waits look at it.
PEERHEAP_HOST_DEVICE bool has_failed(const Handle& comm) {
#if !defined(__CUDA_ARCH__)
  if (load<Order::synchronizing>(&comm.status->abort) != 0) return true;
#endif
  return load<Order::relaxed>(&comm.counters->failed) != 0;
}

/// Fails the communicator. Of all the threads that try, the first tells the host why.
PEERHEAP_HOST_DEVICE void report(const Handle& comm, const Fault& fault) {
  if (!claim(&comm.counters->failed, 1)) return;
  comm.status->fault = fault;
  store<Order::synchronizing>(&comm.status->fault_posted, 1);
}

/// One wait, between its polls.
class SpinWait {
 public:
  /// Call after a poll that was in vain. Gives a reason to give up, if the deadline has passed, the communicator has
  /// failed, or the rank that `awaited` names has left.
  /// `describe` gives a `pack_wait`, for the host to see.
  template <class Awaited, class Describe>
  PEERHEAP_HOST_DEVICE Reason pause(const Handle& comm, Awaited awaited, Describe describe) {
    if (!backoff_.pause(comm.poll_pause_ns)) return Reason::none;
    const int peer = awaited();
    const bool has_turn = take_turn(comm, peer, describe());
    // A wait that seems to be at its end needs no turn. The timeout may have changed since it was copied.
    if (has_turn || has_left(peer) || is_overdue(comm, load<Order::relaxed>(&comm.counters->timeout_ns)))
      return read_status(comm, peer);
    return has_failed(comm) ? Reason::aborted : Reason::none;
  }

  /// The same without the pause, for a single thread that paces itself. It always reads the status.
  PEERHEAP_HOST_DEVICE Reason check(const Handle& comm, int peer, Word description) {
    take_turn(comm, peer, description);
    return read_status(comm, peer);
  }

  /// The deadline runs from now.
  PEERHEAP_HOST_DEVICE void restart() { backoff_ = {}; }

  /// This was known before the last poll, so that poll has seen everything that the rank ever wrote.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool has_left(int peer) const { return ((left_ >> peer) & 1) != 0; }

 private:
  PEERHEAP_HOST_DEVICE bool is_overdue(const Handle& comm, Word timeout_ns) {
    return backoff_.waited_ns() > comm.extra_wait_ns + (comm.timeouts * timeout_ns);
  }

  /// A GPU's loads from one line of host memory are serialised, at about a microsecond each. If every warp of a grid
  /// read the status, they would still be queueing a millisecond after the peer had come. So of all that wait for one
  /// peer, one has the turn in each tick, and shows its wait to the host. The others learn from `has_failed` if it
  /// gives up. On the CPU every thread has the turn.
  PEERHEAP_HOST_DEVICE static bool take_turn(const Handle& comm, int peer, Word description) {
#if defined(__CUDA_ARCH__)
    Word* const read_at = &comm.counters->status_read_at[peer];
    const Word last = load<Order::relaxed>(read_at);
    const Word tick = nanoseconds() >> tick_bits;
    if (last == tick || !replace(read_at, last, tick)) return false;
#else
    comm.status->while_waiting();
#endif
    store<Order::relaxed>(&comm.status->waits[peer], description);
    return true;
  }

  PEERHEAP_HOST_DEVICE Reason read_status(const Handle& comm, int peer) {
    if (has_left(peer)) return Reason::peer_left;
    left_ = load<Order::synchronizing>(&comm.status->left);
    if (has_failed(comm) || load<Order::synchronizing>(&comm.status->abort) != 0) return Reason::aborted;
    const Word timeout_ns = load<Order::relaxed>(&comm.status->timeout_ns);
#if defined(__CUDA_ARCH__)
    store<Order::relaxed>(&comm.counters->timeout_ns, timeout_ns);
#endif
    return is_overdue(comm, timeout_ns) && !has_left(peer) ? Reason::timeout : Reason::none;
  }

  Backoff backoff_;
  Word left_ = 0;
};

/// Polls `ready`. Returns false, after reporting why, if its SpinWait gives up.
template <class Ready, class Awaited>
PEERHEAP_HOST_DEVICE bool wait_for(const Handle& comm, const PackedCall& call, Word sequence, Ready ready,
                                   Awaited awaited) {
  SpinWait spin_wait;
  PEERHEAP_NO_UNROLL
  while (!ready()) {
    int peer = 0;
    const Reason reason =
        spin_wait.pause(comm, [&] { return peer = awaited(); }, [&] { return pack_wait(call.word[0], sequence); });
    if (reason == Reason::none) continue;
    report(comm, {reason, peer, sequence, call, {}});
    return false;
  }
  return true;
}

/// Waits until `counter`, which `peer` releases, has got to `target`.
PEERHEAP_HOST_DEVICE bool wait_for_counter(const Handle& comm, const PackedCall& call, Word sequence, int peer,
                                           const Word* counter, Word target) {
  return wait_for(
      comm, call, sequence, [&] { return reached(load<Order::synchronizing>(counter), target); }, [&] { return peer; });
}

/// Whether an in-kernel call may go ahead. A bad argument fails the communicator, since a kernel cannot throw.
PEERHEAP_HOST_DEVICE bool admit(const Handle& comm, Operation operation, int peer, int channel,
                                bool range_fits = true) {
  Reason reason = Reason::none;
  if (!range_fits) reason = Reason::bad_range;
  if (channel < 0 || channel >= channel_limit) reason = Reason::bad_channel;
  if (peer < 0 || peer >= comm.size) reason = Reason::bad_peer;
  if (reason == Reason::none) return !has_failed(comm);
  report(comm, {reason, reason == Reason::bad_channel ? channel : peer, 0, pack_call(operation), {}});
  return false;
}

}  // namespace peerheap::device::detail
