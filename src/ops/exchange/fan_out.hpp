// An exchange of long segments in which a sender's receivers all get the same bytes, so that it loads them once. They
// go straight into the peers' outputs if those are symmetric. Else the sender stages them at home, and the peers fetch
// them. rounds.hpp has the protocol.
#pragma once

#include "kernel/rounds.hpp"
#include "kernel/subgroups.hpp"
#include "ops/exchange/pattern.hpp"

namespace peerheap::kernel {

/// Copies whole vectors to `destination(i)` for each i below `count`, skipping null ones, and loads each vector once.
/// Returns how many bytes that was: none if an address is unaligned, or on the CPU, where memcpy is faster.
template <class Destination>
PEERHEAP_HOST_DEVICE std::uint32_t spread([[maybe_unused]] Lanes lanes, [[maybe_unused]] const std::byte* source,
                                          [[maybe_unused]] std::uint32_t bytes, [[maybe_unused]] int count,
                                          [[maybe_unused]] Destination destination) {
#if defined(__CUDA_ARCH__)
  using Vector = Chunk<16>;
  constexpr std::uint32_t in_flight = 8;
  bool aligned = Vector::is_aligned(source);
  PEERHEAP_NO_UNROLL
  for (int i = lanes.lane % warp_size; i < count; i += warp_size) aligned &= Vector::is_aligned(destination(i));
  if (!__all_sync(~0U, aligned)) return 0;

  const std::uint32_t whole = bytes / 16 * 16;
  const std::uint32_t step = lanes.size * 16;
  PEERHEAP_NO_UNROLL
  for (std::uint32_t at = lanes.lane * 16; at < whole; at += in_flight * step) {
    Vector held[in_flight];
    PEERHEAP_UNROLL
    for (std::uint32_t k = 0; k < in_flight; ++k)
      held[k] = at + (k * step) < whole ? Vector::read(source + at + (k * step)) : Vector{};
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      std::byte* to = destination(i);
      if (to == nullptr) continue;
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < in_flight; ++k) {
        if (at + (k * step) < whole) held[k].write(to + at + (k * step));
      }
    }
  }
  return whole;
#else
  return 0;
#endif
}

template <class Pattern>
struct FanOut {
  struct Args {
    Ends ends;
    Rounds rounds;
    Pattern pattern;
    Segment own;       // what this rank sends
    RankMask targets;  // whom it writes that for. One peer stands for all where it is staged

    /// Worked out on the host, since the kernel has no registers to spare.
    static Args of(const Ends& ends, const Rounds& rounds, const Pattern& pattern) {
      const Handle& comm = ends.collective.workspace.comm;
      Args args{ends, rounds, pattern, {}, 0};
      for (int i = 0; i < comm.size; ++i) {
        const int rank = ends.collective.workspace.other(i);
        const Segment segment = pattern.of(comm.rank, rank);
        if (segment.bytes == 0) continue;
        args.own = segment;
        if (rounds.direct || rank == comm.rank || args.targets == 0) args.targets |= RankMask{1} << rank;
      }
      return args;
    }
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.ends.collective.workspace;
    const Rounds& rounds = args.rounds;
    const int self = workspace.comm.rank;

    wait_for_stream();
    Step step(group, grid, args.ends.collective);
    Flags flags(step);
    const auto offer = [&](std::uint32_t round) {
      const Range part = rounds.part(grid, round, args.own.bytes);
      const std::byte* from = args.ends.input + args.own.from + part.begin;
      const auto place_for = [&](int rank) -> std::byte* {
        std::byte* to = rounds.direct || rank == self ? args.ends.output_of(rank) + args.own.to + part.begin
                                                      : rounds.slot(step, round, self, self);
        return has(args.targets, rank) && to != from ? to : nullptr;
      };
      const std::uint32_t done = spread(lanes_of(group), from, static_cast<std::uint32_t>(part.bytes),
                                        workspace.comm.size, [&](int i) { return place_for(workspace.other(i)); });
      if (done == part.bytes) return;
      for_each_rank(group, workspace, workspace.comm.size, [&](Lanes lanes, int rank) {
        if (std::byte* to = place_for(rank)) copy(lanes, to + done, from + done, part.bytes - done);
      });
    };
    const auto fetch = [&](std::uint32_t round) {
      for_each_other(group, workspace, [&](Lanes lanes, int peer) {
        const Segment segment = args.pattern.of(peer, self);
        const Range part = rounds.part(grid, round, segment.bytes);
        copy<Streaming::destination>(lanes, args.ends.collective.output + segment.to + part.begin,
                                     rounds.slot(step, round, peer, peer), part.bytes);
      });
    };

    rounds.open(step);
    if (!rounds.direct) step.sync();  // whole warps must enter `spread`
    rounds.run(step, flags, offer, fetch);
    step.finish();
  }
};

}  // namespace peerheap::kernel
