#include "ops/common/shards.hpp"

namespace peerheap::ops {

ExchangeProblem exchange_problem(const CollectiveCall& call, std::size_t longest, const Checked& reached,
                                 Algorithm algorithm, std::size_t block_cap) {
  const detail::Context& context = call.context();
  return {longest,
          call.ranks(),
          block_cap,
          context.workspace().inbox_slot,
          context.workspace().staging_slot,
          reached.identity != 0,
          context.topology().link,
          context.topology().speed,
          algorithm};
}

ShardSizes ShardSizes::of(CollectiveCall& call, const char* name, const ConstArrayRef& whole,
                          std::span<const std::size_t> counts) {
  const std::size_t items = whole.count() / scale_of(whole);
  if (counts.empty() && items % call.ranks() != 0)
    call.refuse(name, " has ", items, " elements, which do not divide among ", call.ranks(), " ranks");
  ShardSizes sizes{call.share_out("counts", counts, items)};
  for (std::size_t& start : sizes.starts) start *= scale_of(whole) * size_of(whole.type());
  for (int rank = 0; rank < static_cast<int>(call.ranks()); ++rank) {
    sizes.longest = std::max(sizes.longest, sizes.bytes(rank));
    sizes.equal = sizes.equal && sizes.bytes(rank) == sizes.bytes(0);
  }
  return sizes;
}

}  // namespace peerheap::ops
