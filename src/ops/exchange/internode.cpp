#include "ops/exchange/internode.hpp"

#include <numeric>

#include "ops/exchange/exchange.hpp"

namespace peerheap::ops::across {
namespace {

/// Each part goes straight to its rank.
void swap_parts(TwoLevels& levels, const Parts& inputs, const Parts& outputs) {
  std::vector<nccl::Transfer> transfers;
  for (int rank = 0; rank < levels.roster.size(); ++rank) {
    if (levels.roster.is_near(rank) || at(inputs, rank).empty()) continue;
    transfers.push_back({rank, at(inputs, rank).data(), at(inputs, rank).size(), true});
    transfers.push_back({rank, at(outputs, rank).data(), at(outputs, rank).size(), false});
  }
  levels.send(transfers);
  const std::vector<int>& near = levels.roster.ranks_on(levels.roster.machine());
  const std::size_t most = levels.piece_bytes(near.size());
  for (std::size_t done = 0; done < levels.own(inputs).size(); done += most) {
    const Packing from(cut(inputs, done, most), near, levels.scratch());
    const Packing to(cut(outputs, done, most), near, levels.scratch() + (near.size() * most));
    from.pack(levels.schedule);
    CollectiveCall step(levels.call, levels.schedule);
    ops::all_to_all(step, {from.data(), from.bytes(), DataType::byte}, {to.data(), to.bytes(), DataType::byte},
                    {.max_blocks = levels.max_blocks});
    to.unpack(levels.schedule);
  }
}

}  // namespace

void gather_parts(TwoLevels& levels, std::byte* input, const Parts& parts) {
  levels.for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t /*area*/) {
    const Packing packing(piece, levels.order(), levels.scratch());
    const auto place_of = [&](int rank) { return packing.data() + packing.offset(rank); };
    const auto [counts, first] = levels.seats_shares(packing, piece, 1);
    if (!levels.own(piece).empty() && place_of(levels.me()) != input + done)
      levels.schedule.add(exec::Copy{place_of(levels.me()), input + done, levels.own(piece).size()});
    levels.cross(piece, /*to_owners=*/false, place_of, [&](int /*machine*/) { return place_of(levels.me()); });
    CollectiveCall step(levels.call, levels.schedule);
    ops::all_gather(step, {packing.data() + first, counts[levels.seat()], DataType::byte},
                    {packing.data(), packing.bytes(), DataType::byte},
                    {.counts = counts, .max_blocks = levels.max_blocks});
    packing.unpack(levels.schedule);
  });
}

Choice all_gather(CollectiveCall& call, const Checked& input, const Checked& output, const protocol::Shards& shards,
                  int max_blocks) {
  TwoLevels levels(call, max_blocks);
  gather_parts(levels, input.data, by_shards(call, output, shards));
  return levels.finish(output);
}

Choice broadcast(CollectiveCall& call, const Checked& data, int root, int max_blocks) {
  TwoLevels levels(call, max_blocks);
  gather_parts(levels, data.data, all_of_root(call, data, root));
  return levels.finish(call.self() == static_cast<std::size_t>(root) ? Checked{nullptr, 0} : data);
}

Choice all_to_all(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks) {
  TwoLevels levels(call, max_blocks);
  const std::size_t share = input.bytes / call.ranks();
  const std::vector<int> by_rank = [&] {
    std::vector<int> ranks(call.ranks());
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }();
  swap_parts(levels, in_turn({input.data, input.bytes}, share, by_rank),
             in_turn({output.data, output.bytes}, share, by_rank));
  return levels.finish(output);
}

}  // namespace peerheap::ops::across
