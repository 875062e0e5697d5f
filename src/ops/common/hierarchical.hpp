// Collectives between machines: peerheap's own within each, and NCCL's sends and receives between them.
//
// Every byte belongs to one rank, which has a gateway on each machine (RankMap::gateway). A reduction goes first to the
// gateways, within each machine, and then from them to the owner, which combines the machines in order. A gather goes
// the other way. So a byte crosses the network once for each machine that gives or needs it, and has one value on all
// ranks. The other collectives are made of those two. An all-reduce can save the gather between machines: see
// ops/all_reduce/internode.cpp.
//
// A collective opens with a roll call (runtime/internode/roll_call.hpp), after which a machine's ranks meet. So all
// know that all made the same call before NCCL is given a size that a peer could disagree with.
#pragma once

#include "ops/common/collective_call.hpp"
#include "ops/common/packing.hpp"
#include "ops/common/shards.hpp"

namespace peerheap::ops::internode {

inline constexpr std::size_t part_grain = 256;

/// The steps that all of them share. A collective launches at `finish`, unless its call is being recorded.
class Hierarchical {
 public:
  /// A collective whose first step is one within the machine needs no meeting before it. `payload` is the roll call's.
  enum class Opening : std::uint8_t { meeting, own_step };

  /// The call's description must be complete.
  Hierarchical(CollectiveCall& whole, int block_limit, Opening opening = Opening::meeting,
               std::span<const std::byte> payload = {});

  /// A step within the machine. After the last, the caller may add only work that waits for nobody.
  [[nodiscard]] CollectiveCall step(bool is_last = false);

  /// What `work` adds runs beside the stream, once the stream has got this far. Gives its end.
  exec::Schedule::Mark beside(const std::function<void()>& work);
  [[nodiscard]] exec::StreamSlot stream_slot() const { return stream_slot_; }

  [[nodiscard]] int me() const { return rank_map.rank(); }
  [[nodiscard]] std::size_t local_rank() const { return static_cast<std::size_t>(rank_map.local_rank_of(me())); }
  [[nodiscard]] std::span<std::byte> own(const Parts& parts) const { return at(parts, me()); }
  [[nodiscard]] std::byte* scratch() const { return cluster_.scratch().data(); }
  [[nodiscard]] std::size_t scratch_bytes() const { return cluster_.scratch().size(); }
  [[nodiscard]] ReduceOp op_within_a_machine() const {
    return call.description.op == ReduceOp::average ? ReduceOp::sum : call.description.op;
  }

  /// The ranks, by their gateways on a machine with so many ranks. Where all machines have that many, it is the
  /// same on all.
  [[nodiscard]] std::vector<int> order_for(int local_ranks) const;
  [[nodiscard]] std::vector<int> order() const { return order_for(call.context().size()); }

  /// The most bytes of each of so many parts that go in one piece, if `at_once` pieces share the scratch.
  [[nodiscard]] std::size_t piece_bytes(std::size_t parts, std::size_t at_once = 1) const;

  /// Calls `function(piece, done, area)`, where `area` is the room that all parts of a piece need.
  void for_each_piece(const Parts& parts,
                      const std::function<void(const Parts&, std::size_t, std::size_t)>& function) const;

  /// How many units each rank of this machine is the gateway for, and the byte of the packing where this rank's start.
  [[nodiscard]] std::pair<std::vector<std::size_t>, std::size_t> local_shares(const Packing& packing,
                                                                              const Parts& piece,
                                                                              std::size_t unit) const;

  /// Between owners and their gateways. `for_rank` is where this rank, as a gateway, keeps another's part, and
  /// `for_machine` where it keeps its own part for its gateway there.
  using Address = std::function<std::byte*(int)>;
  void cross(const Parts& piece, bool to_owners, const Address& for_rank, const Address& for_machine);
  void send(const std::vector<nccl::Transfer>& transfers);

  /// Between the ranks of a rail, where machines are equal in size: see NetChannel::swap.
  void swap(std::span<std::byte> message, const Address& for_machine);

  /// Reduces the machines' results in their order.
  void combine(const std::byte* received, std::size_t stride, const std::byte* own_machines,
               std::span<std::byte> output);

  /// `output` is what a failure fills with NaN.
  Choice finish(const Checked& output);

  CollectiveCall& call;
  const bootstrap::RankMap& rank_map;
  exec::Schedule& schedule;
  int max_blocks;

 private:
  [[nodiscard]] bool stands_for(int rank) const { return rank_map.gateway(rank_map.machine(), rank) == me(); }
  void meet(bool last);

  const runtime::Cluster& cluster_;
  exec::Schedule own_schedule_;
  exec::StreamSlot stream_slot_ = exec::StreamSlot::own;
  bool has_ended_ = false;
  std::size_t bytes_sent_;
};

Parts by_shards(const CollectiveCall& call, const Checked& array, const ShardSizes& shards);

/// `order` says whose part comes first, and so on.
Parts in_turn(std::span<std::byte> array, std::size_t share, const std::vector<int>& order);

Parts all_of_root(const CollectiveCall& call, const Checked& array, int root);

}  // namespace peerheap::ops::internode
