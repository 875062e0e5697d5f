#include "ops/exchange/internode.hpp"

#include <numeric>

#include "ops/exchange/exchange.hpp"

namespace peerheap::ops::internode {
namespace {

/// Each part goes straight to its rank.
void swap_parts(Hierarchical& steps, const Parts& inputs, const Parts& outputs) {
  std::vector<nccl::Transfer> transfers;
  for (int rank = 0; rank < steps.rank_map.size(); ++rank) {
    if (steps.rank_map.is_local(rank) || at(inputs, rank).empty()) continue;
    transfers.push_back({rank, at(inputs, rank).data(), at(inputs, rank).size(), true});
    transfers.push_back({rank, at(outputs, rank).data(), at(outputs, rank).size(), false});
  }
  steps.send(transfers);
  const std::vector<int>& intra_node = steps.rank_map.ranks_on(steps.rank_map.machine());
  const std::size_t most = steps.piece_bytes(intra_node.size());
  for (std::size_t done = 0; done < steps.own(inputs).size(); done += most) {
    const Packing from(cut(inputs, done, most), intra_node, steps.scratch());
    const Packing to(cut(outputs, done, most), intra_node, steps.scratch() + (intra_node.size() * most));
    from.pack(steps.schedule);
    CollectiveCall step = steps.step();
    ops::all_to_all(step, {from.data(), from.bytes(), DataType::byte}, {to.data(), to.bytes(), DataType::byte},
                    {.max_blocks = steps.max_blocks});
    to.unpack(steps.schedule);
  }
}

/// Gives all ranks each rank's `input`, in its part.
void gather_parts(Hierarchical& steps, const std::byte* input, const Parts& parts) {
  steps.for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t /*area*/) {
    const PieceGather gather(steps, piece, steps.scratch());
    gather.between_machines(input + done);
    gather.within_machine();
  });
}

}  // namespace

void PieceGather::between_machines(const std::byte* input) const {
  const auto place_of = [&](int rank) { return packing_.data() + packing_.offset(rank); };
  std::byte* const own = place_of(steps_.me());
  if (!steps_.own(piece_).empty() && own != input)
    steps_.schedule.add(exec::Copy{own, input, steps_.own(piece_).size()}, steps_.stream_slot());
  steps_.cross(piece_, /*to_owners=*/false, place_of, [&](int /*machine*/) { return own; });
}

void PieceGather::within_machine(bool is_last) const {
  const auto [counts, first] = steps_.local_shares(packing_, piece_, 1);
  CollectiveCall step = steps_.step(is_last);
  ops::all_gather(step, {packing_.data() + first, counts[steps_.local_rank()], DataType::byte},
                  {packing_.data(), packing_.bytes(), DataType::byte},
                  {.counts = counts, .max_blocks = steps_.max_blocks});
  packing_.unpack(steps_.schedule);
}

Choice all_gather(CollectiveCall& call, const Checked& input, const Checked& output, const ShardSizes& shards,
                  int max_blocks) {
  Hierarchical steps(call, max_blocks);
  gather_parts(steps, input.data, by_shards(call, output, shards));
  return steps.finish(output);
}

Choice broadcast(CollectiveCall& call, const Checked& source, const Checked& data, int root, int max_blocks) {
  Hierarchical steps(call, max_blocks);
  gather_parts(steps, source.data, all_of_root(call, data, root));
  const bool keeps_data = call.self() == static_cast<std::size_t>(root) && source.data == data.data;
  return steps.finish(keeps_data ? Checked{nullptr, 0} : data);
}

Choice all_to_all(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks) {
  Hierarchical steps(call, max_blocks);
  const std::size_t share = input.bytes / call.ranks();
  const std::vector<int> by_rank = [&] {
    std::vector<int> ranks(call.ranks());
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }();
  std::vector<int> remote = by_rank;
  std::erase_if(remote, [&](int rank) { return steps.rank_map.is_local(rank) || share == 0; });
  call.connect(call.context().cluster()->collectives(), remote);
  swap_parts(steps, in_turn({input.data, input.bytes}, share, by_rank),
             in_turn({output.data, output.bytes}, share, by_rank));
  return steps.finish(output);
}

}  // namespace peerheap::ops::internode
