// The layout of the memory that collectives use. Consecutive steps use alternate halves of it: see step.hpp.
#pragma once

#include <cstddef>

#include "kernel/kernel.hpp"

namespace peerheap::kernel {

/// How far a rank's collectives have got. A step is one launch that waits for all peers; a collective in pieces takes
/// several, and a halo exchange none.
struct Progress {
  WordPair step_and_sequence[block_limit];  // one copy for each block, so that none is read and written at once
  Word meetings[block_limit];               // how often each block has raised its flags
  Word filler;                              // the last launch whose output a block has undertaken to fill with NaN
  Word opened;  // one more than the last step in which block 0 has checked the calls for the other blocks
};

/// Memory that only its own rank touches.
struct PrivateState {
  device::detail::Counters counters;
  Progress progress;
};

/// The start of each rank's symmetric workspace. The inbox and the staging area follow it.
struct Header {
  device::detail::Signals signals;
  alignas(128) WordPair calls[2][rank_limit][PackedCall::words];       // [parity][sender], as packets
  alignas(128) WordPair stalled_calls[rank_limit][PackedCall::words];  // see call_state.hpp
  alignas(128) Word flags[block_limit][rank_limit];                    // [block][sender]
};

/// A bit for each rank.
using RankMask = Word;

PEERHEAP_HOST_DEVICE bool has(RankMask mask, int rank) { return ((mask >> rank) & 1) != 0; }

/// The most bytes in a rank's workspace.
inline constexpr std::size_t workspace_limit = std::size_t{1} << 31;

struct Workspace {
  Handle comm;
  Progress* progress;
  RankMask peers;              // all ranks but this
  std::uint32_t inbox_slot;    // bytes of packets for each parity and sender
  std::uint32_t staging_slot;  // bytes of plain data for each parity and sender
  int progress_copies;         // the most blocks that this communicator ever launches
  bool in_host_memory;

  [[nodiscard]] PEERHEAP_HOST_DEVICE Header* header() const { return comm.here<Header>(); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Header* header(int owner) const { return comm.at<Header>(owner); }

  /// Offsets in any rank's workspace.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t inbox(int parity, int sender) const {
    return std::uint32_t{sizeof(Header)} + (slot(parity, sender) * inbox_slot);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t staging(int parity, int sender) const {
    return inbox(2, 0) + (slot(parity, sender) * staging_slot);
  }

  /// The other ranks in turn, starting with the next, so that all ranks do not write to the same one at once.
  /// After the last of them comes this rank.
  [[nodiscard]] PEERHEAP_HOST_DEVICE int other(int index) const {
    const int peer = comm.rank + 1 + index;
    return peer < comm.size ? peer : peer - comm.size;
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t slot(int parity, int sender) const {
    return static_cast<std::uint32_t>((parity * comm.size) + sender);
  }
};

/// What every collective's kernel is given.
struct Collective {
  Workspace workspace;
  PackedCall call;
  std::byte* output;
  std::size_t nan_bytes;  // how much of the output to fill if the call fails: all of it, or none for integers
};

}  // namespace peerheap::kernel
