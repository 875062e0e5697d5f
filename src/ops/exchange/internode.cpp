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
    CollectiveCall step(steps.call, steps.schedule);
    ops::all_to_all(step, {from.data(), from.bytes(), DataType::byte}, {to.data(), to.bytes(), DataType::byte},
                    {.max_blocks = steps.max_blocks});
    to.unpack(steps.schedule);
  }
}

}  // namespace

void gather_parts(Hierarchical& steps, std::byte* input, const Parts& parts) {
  steps.for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t /*area*/) {
    const Packing packing(piece, steps.order(), steps.scratch());
    const auto place_of = [&](int rank) { return packing.data() + packing.offset(rank); };
    const auto [counts, first] = steps.local_shares(packing, piece, 1);
    if (!steps.own(piece).empty() && place_of(steps.me()) != input + done)
      steps.schedule.add(exec::Copy{place_of(steps.me()), input + done, steps.own(piece).size()});
    steps.cross(piece, /*to_owners=*/false, place_of, [&](int /*machine*/) { return place_of(steps.me()); });
    CollectiveCall step(steps.call, steps.schedule);
    ops::all_gather(step, {packing.data() + first, counts[steps.local_rank()], DataType::byte},
                    {packing.data(), packing.bytes(), DataType::byte},
                    {.counts = counts, .max_blocks = steps.max_blocks});
    packing.unpack(steps.schedule);
  });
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
