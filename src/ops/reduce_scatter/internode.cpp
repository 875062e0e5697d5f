#include "ops/reduce_scatter/internode.hpp"

#include "ops/reduce_scatter/reduce_scatter.hpp"

namespace peerheap::ops::internode {

void reduce_parts(Hierarchical& steps, const Parts& parts, std::byte* output) {
  steps.for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t area) {
    const Packing packing(piece, steps.order(), steps.scratch());
    std::byte* partials = steps.scratch() + area;
    std::byte* received = partials + area;
    const std::size_t stride = round_up(steps.own(piece).size(), part_grain);
    const DataType type = steps.call.description.type();
    const auto [counts, first] = steps.local_shares(packing, piece, size_of(type));

    packing.pack(steps.schedule);
    CollectiveCall step(steps.call, steps.schedule);
    ops::reduce_scatter(step, {packing.data(), packing.bytes() / size_of(type), type},
                        {partials, counts[steps.local_rank()], type},
                        {.op = steps.op_within_a_machine(), .counts = counts, .max_blocks = steps.max_blocks});
    const auto partial_of = [&](int rank) { return partials + (packing.offset(rank) - first); };
    steps.cross(piece, /*to_owners=*/true, partial_of,
                [&](int machine) { return received + (static_cast<std::size_t>(machine) * stride); });
    steps.combine(received, stride, partial_of(steps.me()), {output + done, steps.own(piece).size()});
  });
}

Choice reduce_scatter(CollectiveCall& call, const Checked& input, const Checked& output, const ShardSizes& shards,
                      int max_blocks) {
  Hierarchical steps(call, max_blocks);
  reduce_parts(steps, by_shards(call, input, shards), output.data);
  return steps.finish(output);
}

}  // namespace peerheap::ops::internode
