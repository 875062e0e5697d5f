// The words behind a communicator that kernels read and write.
#pragma once

#include <cstddef>
#include <cstdint>

#include "peerheap/device/detail/atomics.hpp"
#include "peerheap/limits.hpp"

namespace peerheap::device::detail {

/// Those from `barrier` on are collectives.
enum class Operation : std::uint8_t {
  none,
  put,
  get,
  signal,
  wait_signal,
  kernel_barrier,
  wait_value,
  signal_pad,
  send,
  recv,
  barrier,
  all_reduce,
  halo_exchange,
  halo_reverse,
  reduce,
  all_reduce_rms_norm,
  all_gather,
  reduce_scatter,
  broadcast,
  all_to_all,
  all_to_all_with_splits,
  all_gather_with_progress,
  all_gather_matmul,
  matmul_reduce_scatter,
  experts_dispatch,
  experts_combine
};

/// A call's arguments, packed for ranks to compare. The operation is the lowest byte; the channel, the top 16 bits of
/// the first word.
struct PackedCall {
  static constexpr int words = 4;
  Word word[words];
};

PEERHEAP_HOST_DEVICE PackedCall pack_call(Operation operation, int channel = 0) {
  return {{static_cast<Word>(operation) | (static_cast<Word>(channel) << 48), 0, 0, 0}};
}

/// A wait in one word: its call's operation and channel, where they are in the call, and the sequence number between.
inline constexpr Word wait_sequence_bits = ((Word{1} << 40) - 1) << 8;
PEERHEAP_HOST_DEVICE Word pack_wait(Word call, Word sequence) {
  return (call & ~wait_sequence_bits) | ((sequence << 8) & wait_sequence_bits);
}

enum class Reason : std::uint8_t {
  none,
  aborted,
  timeout,
  peer_left,
  mismatch,
  unread,
  posted_again,
  bad_peer,
  bad_channel,
  bad_range,
  bad_splits,
  overflow,
  bad_expert,
  bad_route,
  // Between machines, where `peer` is the communicator's rank and not a local one.
  inter_node_abort,
  inter_node_timeout,
  inter_node_mismatch,
  inter_node_failure,
  inter_node_loss
};

/// Why a kernel gave up.
struct Fault {
  Reason reason;
  int peer;
  Word sequence;
  PackedCall mine;
  PackedCall theirs;  // or, for what a rank was given, two numbers: see `explain` in src/runtime/fault.cpp
};

/// In host memory, so that the host's watchdog and a running kernel can talk without a CUDA call.
struct Status {
  Word abort;                     // host to kernels: stop waiting
  Word left;                      // host to kernels: a bit for each rank that has gone in good order
  Word timeout_ns;                // host to kernels: it may change while they run, and between a graph's replays
  bool (*while_waiting)();        // for kernels on the CPU to call: it may set `abort`, if their thread is interrupted
  alignas(64) Word fault_posted;  // kernel to host: released after `fault` is written
  Fault fault;
  alignas(64) Word waits[rank_limit];  // kernels to host: for `peerheap status`, which clears them and looks again
};

/// In memory that only this rank touches, next to its processor. Counters live here and not in a kernel's arguments,
/// so that a graph can be replayed.
struct Counters {
  alignas(128) Word failed;
  alignas(128) Word sent[rank_limit][channel_limit];
  Word taken[rank_limit][channel_limit];
  Word barriers[channel_limit];
  alignas(128) Word timeout_ns;     // the status's, as a wait last read it
  Word status_read_at[rank_limit];  // the tick in which a wait for that rank last read the status
};

/// A tick is the clock's nanoseconds without so many low bits, and so about a millisecond.
inline constexpr int tick_bits = 20;

/// At the start of each rank's symmetric workspace. The rank in the index is a word's only writer.
struct Signals {
  Word count[rank_limit][channel_limit];
  Word barrier[channel_limit][rank_limit];

  /// One more than the number of any rank that gave up a call; the one word that all write. A GPU's loads from one line
  /// of host memory are serialised, so it has copies, which few blocks share.
  struct alignas(128) FailedPeer {
    Word copy;
  };
  static constexpr unsigned failed_peer_copies = 32;
  FailedPeer failed_peers[failed_peer_copies];

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word failed_peer(unsigned block = 0) const {
    return load<Order::cpu_only>(&failed_peers[block % failed_peer_copies].copy);
  }

  /// It is visible everywhere before any later write of this thread.
  PEERHEAP_HOST_DEVICE void set_failed_peer(int rank) {
    const Word word = static_cast<Word>(rank) + 1;
    PEERHEAP_NO_UNROLL
    for (unsigned i = 1; i < failed_peer_copies; ++i) store<Order::cpu_only>(&failed_peers[i].copy, word);
    store_and_flush(&failed_peers[0].copy, word);
  }
};

/// The workspace is small enough for 32-bit offsets, which saves instructions where each one counts.
struct Handle {
  std::byte* first;  // rank 0's workspace
  std::byte* own;
  Counters* counters;
  Status* status;
  std::uint64_t extra_wait_ns;  // a wait may last this long, plus `timeouts` times the status's timeout
  std::uint64_t stride;         // NCCL's is a multiple of 4 GiB
  std::uint32_t poll_pause_ns;  // not 0 where every poll crosses PCIe
  int rank;
  int size;
  std::uint32_t timeouts;

  template <class T>
  [[nodiscard]] PEERHEAP_HOST_DEVICE T* at(int owner, std::uint32_t offset = 0) const {
    return reinterpret_cast<T*>(first + offset + (static_cast<std::uint32_t>(owner) * stride));
  }

  template <class T>
  [[nodiscard]] PEERHEAP_HOST_DEVICE T* here(std::uint32_t offset = 0) const {
    return reinterpret_cast<T*>(own + offset);
  }
};

}  // namespace peerheap::device::detail
