// An exchange of long segments: straight into the peers' outputs if those are symmetric, and else through their staging
// areas. What is the same for all is staged once, at home, and the peers fetch it. Each segment crosses a link once.
// rounds.hpp has the protocol.
#pragma once

#include "protocol/exchange/pattern.hpp"
#include "protocol/rounds.hpp"
#include "protocol/teams.hpp"

namespace peerheap::protocol {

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

/// The step's call has been posted, as `Rounds::run` says.
template <Group G, class Pattern>
PEERHEAP_HOST_DEVICE void exchange(Step<G>& step, Flags<G>& flags, const Ends& ends, const Pattern& pattern,
                                   const Rounds& rounds) {
  const Workspace& workspace = step.workspace();
  const int self = workspace.comm.rank;
  const int ranks = workspace.comm.size;
  std::byte* const output = ends.collective.output;
  const bool at_home = !rounds.direct && pattern.same_for_all();
  // At most one rank, a broadcast's root, receives nothing.
  const int any_receiver = workspace.other(ranks > 1 && pattern.of(self, workspace.other(0)).bytes == 0 ? 1 : 0);

  const auto offer = [&](std::uint32_t round) {
    struct Move {
      std::byte* to;
      const std::byte* from;
      std::size_t bytes;
    };
    const auto move_to = [&](int peer) {
      const Segment segment = pattern.of(self, peer);
      const Range part = rounds.part(step.grid(), round, segment.bytes);
      const std::byte* from = ends.input + segment.from + part.begin;
      std::byte* to =
          rounds.direct || peer == self
              ? output + ((peer - self) * static_cast<std::ptrdiff_t>(ends.output_stride)) + segment.to + part.begin
              : rounds.slot(step, round, at_home ? self : peer, self);
      const bool repeated = at_home && peer != self && peer != any_receiver;
      return Move{to == from || part.bytes == 0 || repeated ? nullptr : to, from, part.bytes};
    };
    std::uint32_t done = 0;
    if (pattern.same_for_all()) {
      const Move any = move_to(any_receiver);
      done = spread(lanes_of(step.group()), any.from, static_cast<std::uint32_t>(any.bytes), ranks,
                    [&](int i) { return move_to(workspace.other(i)).to; });
      if (done == any.bytes) return;
    }
    for_each_rank(step.group(), workspace, ranks, [&](Lanes lanes, int peer) {
      const Move move = move_to(peer);
      if (move.to != nullptr) copy(lanes, move.to + done, move.from + done, move.bytes - done);
    });
  };
  const auto take = [&](std::uint32_t round) {
    for_each_other(step.group(), workspace, [&](Lanes lanes, int peer) {
      const Segment segment = pattern.of(peer, self);
      const Range part = rounds.part(step.grid(), round, segment.bytes);
      copy(lanes, output + segment.to + part.begin, rounds.slot(step, round, at_home ? peer : self, peer), part.bytes);
    });
  };
  rounds.run(step, flags, /*reads_peers=*/false, offer, take);
}

template <class Pattern>
struct Exchange {
  struct Args {
    Ends ends;
    Rounds rounds;
    Pattern pattern;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    Step step(group, grid, args.ends.collective);
    Flags flags(step);
    if (args.rounds.direct) {
      step.open_buffers();
    } else {
      step.post_call();
      step.sync();  // whole warps must enter `spread`
    }
    exchange(step, flags, args.ends, args.pattern, args.rounds);
    step.finish();
  }
};

}  // namespace peerheap::protocol
