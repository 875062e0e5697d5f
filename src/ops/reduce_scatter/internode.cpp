#include "ops/reduce_scatter/internode.hpp"

#include "ops/reduce_scatter/reduce_scatter.hpp"

namespace peerheap::ops::internode {

PieceReduction::PieceReduction(Hierarchical& steps, Parts piece, std::byte* room, std::size_t area)
    : steps_(steps),
      piece_(std::move(piece)),
      packing_(piece_, steps.order(), room),
      partials_(room + area),
      received_(partials_ + area) {}

void PieceReduction::within_machine() const {
  const DataType type = steps_.call.description.type();
  const auto counts = steps_.local_shares(packing_, piece_, size_of(type)).first;
  packing_.pack(steps_.schedule);
  CollectiveCall step = steps_.step();
  ops::reduce_scatter(step, {packing_.data(), packing_.bytes() / size_of(type), type},
                      {partials_, counts[steps_.local_rank()], type},
                      {.op = steps_.op_within_a_machine(), .counts = counts, .max_blocks = steps_.max_blocks});
}

void PieceReduction::between_machines(std::byte* output) const {
  const std::size_t bytes = steps_.own(piece_).size();
  const std::size_t stride = round_up(bytes, part_grain);
  const std::size_t first = steps_.local_shares(packing_, piece_, 1).second;
  const auto partial_of = [&](int rank) { return partials_ + (packing_.offset(rank) - first); };
  steps_.cross(piece_, /*to_owners=*/true, partial_of,
               [&](int machine) { return received_ + (static_cast<std::size_t>(machine) * stride); });
  steps_.combine(received_, stride, partial_of(steps_.me()), {output, bytes});
}

void reduce_parts(Hierarchical& steps, const Parts& parts, std::byte* output) {
  steps.for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t area) {
    const PieceReduction reduction(steps, piece, steps.scratch(), area);
    reduction.within_machine();
    reduction.between_machines(output + done);
  });
}

Choice reduce_scatter(CollectiveCall& call, const Checked& input, const Checked& output, const ShardSizes& shards,
                      int max_blocks) {
  Hierarchical steps(call, max_blocks);
  reduce_parts(steps, by_shards(call, input, shards), output.data);
  return steps.finish(output);
}

}  // namespace peerheap::ops::internode
