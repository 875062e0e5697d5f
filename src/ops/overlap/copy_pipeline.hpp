// Collectives whose data moves by copies, so that the multiprocessors are left to a matmul.
//
// A graph freezes a copy's addresses, so these cannot follow the steps' parity. Instead they have the whole staging
// area between two barriers, which are steps of one warp and carry the call's description like any other. After the
// first, all ranks have finished their earlier collectives; and none starts a later one until all have reached the
// last. In between, pieces take the two halves of the area in turns, with a barrier each. Posting a barrier releases
// the copies before it, and passing it acquires them.
#pragma once

#include <functional>
#include <vector>

#include "ops/common/collective_call.hpp"

namespace peerheap::ops {

using Mark = exec::Schedule::Mark;

/// The same range of several slabs, in rows or in bytes.
struct Box {
  std::size_t slab;
  std::size_t slabs;
  std::size_t begin;
  std::size_t length;

  [[nodiscard]] bool empty() const { return slabs == 0 || length == 0; }

  /// What is left of it where slabs are only so long.
  [[nodiscard]] Box within(std::size_t end) const {
    return {slab, slabs, std::min(begin, end), std::min(begin + length, end) - std::min(begin, end)};
  }

  /// Parts of about one size, of at most `most` in all. A range that is cut is cut at multiples of `grain`, if it can
  /// be.
  [[nodiscard]] std::vector<Box> cut(std::size_t most, std::size_t grain) const;
};

/// An array of [slabs, rows, row_bytes], shared out by its rows.
struct Sharding {
  std::size_t slabs;
  std::size_t row_bytes;
  std::vector<std::size_t> starts;

  [[nodiscard]] std::size_t rows(std::size_t rank) const { return starts[rank + 1] - starts[rank]; }
  [[nodiscard]] std::size_t all_rows() const { return starts.back(); }

  /// The rows of the longest shard.
  [[nodiscard]] Box whole() const;

  /// The offsets of a box of bytes in a rank's own shard, and in the whole array.
  [[nodiscard]] std::size_t in_shard(std::size_t rank, const Box& box) const {
    return (box.slab * shard_pitch(rank)) + box.begin;
  }
  [[nodiscard]] std::size_t in_whole(std::size_t rank, const Box& box) const {
    return (box.slab * whole_pitch()) + (starts[rank] * row_bytes) + box.begin;
  }
  [[nodiscard]] std::size_t shard_pitch(std::size_t rank) const { return rows(rank) * row_bytes; }
  [[nodiscard]] std::size_t whole_pitch() const { return all_rows() * row_bytes; }

  [[nodiscard]] Box in_bytes(const Box& band) const {
    return {band.slab, band.slabs, band.begin * row_bytes, band.length * row_bytes};
  }

  /// A band of rows as one or more boxes of bytes, each of which fits `room` at its `staged_pitch`.
  [[nodiscard]] std::vector<Box> pieces(const Box& band, std::size_t room) const;
};

inline std::size_t staged_pitch(const Box& piece) { return round_up(piece.length, 16); }

class CopyEnginePipeline {
 public:
  /// The call's description must be complete.
  CopyEnginePipeline(CollectiveCall& collective, exec::Schedule& tasks);

  /// A sender's slot on a rank, for the piece with this number. One half's slots lie side by side.
  [[nodiscard]] std::byte* slot(std::size_t piece, std::size_t owner, std::size_t sender = 0) const;
  [[nodiscard]] std::size_t slot_bytes() const { return call.context().workspace().staging_slot; }

  /// The other ranks, starting with the next.
  [[nodiscard]] std::vector<std::size_t> peers() const;

  /// Barriers, on the side stream slot.
  Mark meet(Mark after = exec::Schedule::none) { return barrier(after, false); }
  Mark close(Mark after = exec::Schedule::none) { return barrier(after, true); }

  void poison(const Checked& output, exec::StreamSlot stream_slot, Mark after) {
    add_poison(call, schedule, output, stream_slot, after);
  }

  CollectiveCall& call;
  exec::Schedule& schedule;

 private:
  Mark barrier(Mark after, bool last);
};

/// Adds the tasks that follow when a band of a peer's shard is in the output, at the given mark on the side stream
/// slot.
using OnArrival = std::function<void(std::size_t rank, std::size_t band, Mark mark)>;

/// Gathers the peers' shards band by band, and returns the last barrier. They copy from `input` itself if it is
/// symmetric, and else from this rank's staging area.
Mark gather_by_copies(CopyEnginePipeline& pipeline, const Sharding& sharding, const Checked& input, std::byte* output,
                      const std::vector<Box>& bands, const OnArrival& on_arrival);

/// In the caller's stream: a copy within a GPU needs multiprocessors, and beside a matmul would hold up the barriers.
void place_own_shard(CopyEnginePipeline& pipeline, const Sharding& sharding, const std::byte* input, std::byte* output);

/// Adds the tasks that make a rank's band of the input, and returns the last of them.
using Produce = std::function<Mark(std::size_t rank, const Box& band)>;

/// Reduces and scatters band by band, this rank's own last in each, and returns the last barrier.
Mark reduce_scatter_by_copies(CopyEnginePipeline& pipeline, const Sharding& sharding, const std::byte* input,
                              std::byte* output, const std::vector<Box>& bands, const Produce& produce);

/// The same for one slab, by a pipelined kernel of a few blocks for each band. On pinned memory the sum has to read
/// across the link in any case, and this keeps the link busy in both directions.
void reduce_scatter_by_kernels(CollectiveCall& call, exec::Schedule& schedule, const Sharding& sharding,
                               const std::byte* input, const Checked& output, const std::vector<Box>& bands,
                               const Produce& produce);

}  // namespace peerheap::ops
