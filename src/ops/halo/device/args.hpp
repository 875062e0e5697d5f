// What a halo plan tells its kernels. The tables lie in the rank's private memory, and never change.
#pragma once

#include "kernel/workspace.hpp"
#include "ops/halo/device/box.hpp"
#include "peerheap/data_type.hpp"
#include "peerheap/limits.hpp"

namespace peerheap::kernel {

/// A part of one face, edge or corner: bytes `begin` to `end` of its stream. One subgroup sends and receives it.
struct FaceTask {
  static constexpr std::int8_t nobody = -1;

  Box edge;              // the cells of this rank that the neighbour has a copy of
  Box halo;              // this rank's copy of the neighbour's
  std::uint64_t remote;  // the face's slot in a half of the neighbour's inbox
  std::uint64_t local;   // and in this rank's
  std::uint32_t begin;
  std::uint32_t end;
  std::uint16_t remote_flag;
  std::uint16_t local_flag;
  std::int8_t peer;  // a local rank; `nobody` for a halo that is set to zero
  std::uint8_t edge_array;
  std::uint8_t halo_array;
};

/// In the reverse exchange: cells that all get their addends from the same faces.
struct SumTask {
  Box cells;
  std::uint32_t begin;
  std::uint32_t end;
  std::uint32_t first_addend;
  std::uint16_t addends;
  std::uint8_t array;
  DataType type;
  std::uint8_t step;  // the bytes that a thread adds at a time
};

struct Addend {
  Box cells;            // within the face's stream
  std::uint64_t local;  // as in FaceTask
  int peer;
};

struct HaloArgs {
  Collective collective;
  std::byte* shared;  // rank 0's part of the plan's symmetric memory: Arrivals, flags, and the two halves of the inbox
  std::uint64_t peer_stride;  // from one rank's part to the next
  std::uint64_t halves[2];
  RankMask neighbours;  // local ranks
  Word* rounds;         // how many this plan has finished; one copy for each block
  const FaceTask* faces;
  const SumTask* sums;
  const Addend* addends;
  const Level* levels;
  std::uint32_t face_count;
  std::uint32_t sum_count;
  std::uint32_t warps;                      // those of a block that have tasks, where a subgroup is half a warp
  std::uint32_t floating;                   // a bit for each array that gets NaN if the call fails
  bool sends;                               // false if `begin` has done that
  std::byte* arrays[halo_field_limit + 1];  // the last is what has come from other machines
};

}  // namespace peerheap::kernel
