#include "ops/reduce_scatter/internode.hpp"

#include "ops/reduce_scatter/reduce_scatter.hpp"

namespace peerheap::ops::across {

void reduce_parts(TwoLevels& levels, const Parts& parts, std::byte* output) {
  levels.for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t area) {
    const Packing packing(piece, levels.order(), levels.scratch());
    std::byte* partials = levels.scratch() + area;
    std::byte* received = partials + area;
    const std::size_t stride = round_up(levels.own(piece).size(), part_grain);
    const DataType type = levels.call.description.type();
    const auto [counts, first] = levels.seats_shares(packing, piece, size_of(type));

    packing.pack(levels.schedule);
    CollectiveCall step(levels.call, levels.schedule);
    ops::reduce_scatter(step, {packing.data(), packing.bytes() / size_of(type), type},
                        {partials, counts[levels.seat()], type},
                        {.op = levels.op_within_a_machine(), .counts = counts, .max_blocks = levels.max_blocks});
    const auto partial_of = [&](int rank) { return partials + (packing.offset(rank) - first); };
    levels.cross(piece, /*to_owners=*/true, partial_of,
                 [&](int machine) { return received + (static_cast<std::size_t>(machine) * stride); });
    levels.combine(received, stride, partial_of(levels.me()), {output + done, levels.own(piece).size()});
  });
}

Choice reduce_scatter(CollectiveCall& call, const Checked& input, const Checked& output, const protocol::Shards& shards,
                      int max_blocks) {
  TwoLevels levels(call, max_blocks);
  reduce_parts(levels, by_shards(call, input, shards), output.data);
  return levels.finish(output);
}

}  // namespace peerheap::ops::across
