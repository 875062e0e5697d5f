// A rank puts piece k of its shard into its own staging area and enters barrier k, and its peers then copy it out. It
// overwrites that half with piece k + 2 after barrier k + 1, which each peer enters only once it has copied piece k.
#include "ops/overlap/copy_pipeline.hpp"

namespace peerheap::ops {

using exec::StreamSlot;

namespace {

/// Nothing comes in until the first piece has been staged. A quarter of it is enough to keep the link busy while the
/// rest is.
void begin_short(std::vector<Box>& pieces) {
  const Box first = pieces.front();
  const std::size_t quarter = round_down(first.length / 4, 256);
  if (quarter * first.slabs < 256 * kib) return;  // another barrier would cost more
  pieces.front() = {first.slab, first.slabs, first.begin + quarter, first.length - quarter};
  pieces.insert(pieces.begin(), first.within(first.begin + quarter));
}

}  // namespace

void place_own_shard(CopyEnginePipeline& pipeline, const Sharding& sharding, const std::byte* input,
                     std::byte* output) {
  const std::size_t self = pipeline.call.self();
  const Box all{0, sharding.slabs, 0, sharding.shard_pitch(self)};
  std::byte* place = output + sharding.in_whole(self, all);
  if (!all.empty() && place != input)
    pipeline.schedule.add(exec::Copy{place, input, all.length, all.slabs, sharding.whole_pitch(), all.length});
}

Mark gather_by_copies(CopyEnginePipeline& pipeline, const Sharding& sharding, const Checked& input, std::byte* output,
                      const std::vector<Box>& bands, const OnArrival& on_arrival) {
  const std::size_t self = pipeline.call.self();
  const std::vector<std::size_t> peers = pipeline.peers();
  Mark met = pipeline.meet();  // until then a peer may be fetching an earlier collective's data from here
  const auto fetch = [&](std::size_t peer, const Box& part, const std::byte* source, std::size_t source_pitch) {
    if (part.empty()) return met;
    return pipeline.schedule.add(exec::Copy{output + sharding.in_whole(peer, part), source, part.length, part.slabs,
                                            sharding.whole_pitch(), source_pitch},
                                 StreamSlot::side);
  };

  if (input.identity != 0) {
    for (std::size_t band = 0; band < bands.size(); ++band) {
      for (const std::size_t peer : peers) {
        const Box part = sharding.in_bytes(bands[band]).within(sharding.shard_pitch(peer));
        const std::byte* theirs = input.data + static_cast<std::ptrdiff_t>((peer - self) * input.stride);
        on_arrival(peer, band, fetch(peer, part, theirs + sharding.in_shard(peer, part), sharding.shard_pitch(peer)));
      }
    }
    return pipeline.close();
  }

  std::size_t number = 0;
  for (std::size_t band = 0; band < bands.size() && !peers.empty(); ++band) {
    std::vector<Box> pieces = sharding.pieces(bands[band], pipeline.call.ranks() * pipeline.slot_bytes());
    if (band == 0) begin_short(pieces);
    for (const Box& piece : pieces) {
      Mark offered = exec::Schedule::none;
      if (const Box own = piece.within(sharding.shard_pitch(self)); !own.empty()) {
        offered =
            pipeline.schedule.add(exec::Copy{pipeline.slot(number, self), input.data + sharding.in_shard(self, own),
                                             own.length, own.slabs, staged_pitch(piece), sharding.shard_pitch(self)},
                                  StreamSlot::second_side, {met});
      }
      met = pipeline.meet(offered);
      for (const std::size_t peer : peers) {
        const Mark fetched =
            fetch(peer, piece.within(sharding.shard_pitch(peer)), pipeline.slot(number, peer), staged_pitch(piece));
        if (&piece == &pieces.back()) on_arrival(peer, band, fetched);
      }
      ++number;
    }
  }
  return pipeline.close();
}

}  // namespace peerheap::ops
