#include "ops/cluster/two_levels.hpp"

#include <numeric>

#include "ops/cluster/packing.hpp"
#include "ops/collectives.hpp"
#include "protocol/catalog/common.hpp"

namespace peerheap::ops::across {
namespace {

using exec::Track;

constexpr std::size_t part_grain = 256;

/// So many bytes take about as long on a fast network as one more crossing.
constexpr std::size_t worth_a_crossing = 256 * kib;

class TwoLevels {
 public:
  TwoLevels(CollectiveCall& call, int max_blocks)
      : call_(call),
        roster_(call.context().roster()),
        cluster_(*call.context().cluster()),
        schedule_(call.recording != nullptr ? *call.recording : own_schedule_),
        max_blocks_(max_blocks) {
    // Which buffer an array lies in does not matter here, since no peer reaches it.
    call.description.input = 0;
    call.description.blocks = static_cast<std::uint16_t>(std::min(max_blocks, protocol::block_limit));
    call.description.algorithm = Algorithm::two_shot;
    bootstrap::RankSet partners = 0;
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (!roster_.is_near(rank) && (stands_for(rank) || roster_.gateway(roster_.machine_of(rank), me()) == rank))
        partners |= bootstrap::only(rank);
    }
    cluster_.collectives().exchange(schedule_, Track::own, call.description, {}, partners);
    meet(/*last=*/false);
  }

  /// The most bytes of each of so many parts that go in one piece.
  [[nodiscard]] std::size_t piece_bytes(std::size_t parts) const {
    return round_down(cluster_.scratch().size() / ((2 * parts) + static_cast<std::size_t>(roster_.machines())),
                      part_grain);
  }

  /// Reduces each rank's part of all ranks' arrays into that rank's `output`.
  void reduce(const Parts& parts, std::byte* output) {
    for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t area) {
      const Packing packing(piece, order(), cluster_.scratch().data());
      std::byte* partials = cluster_.scratch().data() + area;
      std::byte* received = partials + area;
      const std::size_t stride = round_up(own(piece).size(), part_grain);
      const DataType type = call_.description.type;
      const auto [counts, first] = seats_shares(packing, piece, size_of(type));

      packing.pack(schedule_);
      CollectiveCall step(call_, schedule_);
      ops::reduce_scatter(step, {packing.data(), packing.bytes() / size_of(type), type},
                          {partials, counts[seat()], type},
                          {.op = op_within_a_machine(), .counts = counts, .max_blocks = max_blocks_});
      const auto partial_of = [&](int rank) { return partials + (packing.offset(rank) - first); };
      cross(piece, /*to_owners=*/true, partial_of,
            [&](int machine) { return received + (static_cast<std::size_t>(machine) * stride); });
      combine(received, stride, partial_of(me()), {output + done, own(piece).size()});
    });
  }

  /// Each rank gets every machine's result for the whole array, and combines them itself.
  void reduce_everywhere(std::span<std::byte> input, std::byte* output) {
    const DataType type = call_.description.type;
    const std::size_t count = input.size() / size_of(type);
    const std::size_t stride = round_up(input.size(), part_grain);
    std::byte* partial = cluster_.scratch().data();
    std::byte* received = partial + stride;

    CollectiveCall step(call_, schedule_);
    ops::all_reduce(step, {input.data(), count, type}, {partial, count, type},
                    {.op = op_within_a_machine(), .max_blocks = max_blocks_});
    cross(
        Parts(call_.ranks(), input), /*to_owners=*/true, [&](int /*rank*/) { return partial; },
        [&](int machine) { return received + (static_cast<std::size_t>(machine) * stride); });
    combine(received, stride, partial, {output, input.size()});
  }

  /// Gives all ranks each rank's part. This rank's comes from `input`, which may be that part itself.
  void gather(std::byte* input, const Parts& parts) {
    for_each_piece(parts, [&](const Parts& piece, std::size_t done, std::size_t /*area*/) {
      const Packing packing(piece, order(), cluster_.scratch().data());
      const auto place_of = [&](int rank) { return packing.data() + packing.offset(rank); };
      const auto [counts, first] = seats_shares(packing, piece, 1);
      if (!own(piece).empty() && place_of(me()) != input + done)
        schedule_.add(exec::Copy{place_of(me()), input + done, own(piece).size()});
      cross(piece, /*to_owners=*/false, place_of, [&](int /*machine*/) { return place_of(me()); });
      CollectiveCall step(call_, schedule_);
      ops::all_gather(step, {packing.data() + first, counts[seat()], DataType::byte},
                      {packing.data(), packing.bytes(), DataType::byte}, {.counts = counts, .max_blocks = max_blocks_});
      packing.unpack(schedule_);
    });
  }

  /// Each part goes straight to its rank.
  void swap(const Parts& inputs, const Parts& outputs) {
    std::vector<nccl::Transfer> transfers;
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (roster_.is_near(rank) || at(inputs, rank).empty()) continue;
      transfers.push_back({rank, at(inputs, rank).data(), at(inputs, rank).size(), true});
      transfers.push_back({rank, at(outputs, rank).data(), at(outputs, rank).size(), false});
    }
    send(transfers);
    const std::vector<int>& near = roster_.ranks_on(roster_.machine());
    const std::size_t most = piece_bytes(near.size());
    for (std::size_t done = 0; done < own(inputs).size(); done += most) {
      const Packing from(cut(inputs, done, most), near, cluster_.scratch().data());
      const Packing to(cut(outputs, done, most), near, cluster_.scratch().data() + (near.size() * most));
      from.pack(schedule_);
      CollectiveCall step(call_, schedule_);
      ops::all_to_all(step, {from.data(), from.bytes(), DataType::byte}, {to.data(), to.bytes(), DataType::byte},
                      {.max_blocks = max_blocks_});
      to.unpack(schedule_);
    }
  }

  /// `output` is what a failure fills with NaN.
  Choice finish(const Checked& output) {
    meet(/*last=*/true);
    add_poison(call_, schedule_, output, Track::own, exec::Schedule::none);
    if (call_.recording == nullptr) call_.launch(std::move(own_schedule_));
    return {Algorithm::two_shot, call_.context().block_cap(max_blocks_), bytes_sent_};
  }

  /// By their gateways on a machine with so many seats. Where all machines have that many, it is the same on all.
  [[nodiscard]] std::vector<int> order_for(int seats) const {
    std::vector<int> ranks(static_cast<std::size_t>(roster_.size()));
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::stable_sort(ranks, {},
                             [&](int rank) { return std::pair(roster_.seat_of(rank) % seats, roster_.seat_of(rank)); });
    return ranks;
  }

 private:
  [[nodiscard]] int me() const { return roster_.rank(); }
  [[nodiscard]] std::size_t seat() const { return static_cast<std::size_t>(roster_.seat_of(me())); }
  [[nodiscard]] bool stands_for(int rank) const { return roster_.gateway(roster_.machine(), rank) == me(); }
  [[nodiscard]] std::span<std::byte> own(const Parts& parts) const { return at(parts, me()); }
  [[nodiscard]] std::vector<int> order() const { return order_for(call_.context().size()); }
  [[nodiscard]] ReduceOp op_within_a_machine() const {
    return call_.description.op == ReduceOp::average ? ReduceOp::sum : call_.description.op;
  }

  /// `area` is the room that all parts of a piece need.
  template <class Function>
  void for_each_piece(const Parts& parts, Function function) const {
    const auto busy =
        static_cast<std::size_t>(std::ranges::count_if(parts, [](const auto& part) { return !part.empty(); }));
    const std::size_t most = piece_bytes(busy);
    const std::size_t longest = std::ranges::max(parts, {}, &std::span<std::byte>::size).size();
    for (std::size_t done = 0; done < longest; done += most) function(cut(parts, done, most), done, busy * most);
  }

  /// How many units each rank of this machine is the gateway for, and the byte of the packing where this rank's start.
  [[nodiscard]] std::pair<std::vector<std::size_t>, std::size_t> seats_shares(const Packing& packing,
                                                                              const Parts& piece,
                                                                              std::size_t unit) const {
    std::vector<std::size_t> counts(static_cast<std::size_t>(call_.context().size()));
    std::size_t first = packing.bytes();
    for (int rank = 0; rank < roster_.size(); ++rank) {
      counts[static_cast<std::size_t>(roster_.seat_of(rank)) % counts.size()] += at(piece, rank).size() / unit;
      if (stands_for(rank)) first = std::min(first, packing.offset(rank));
    }
    return {counts, first};
  }

  /// Between owners and their gateways. `for_rank` is where this rank, as a gateway, keeps another's part, and
  /// `for_machine` where it keeps its own part for its gateway there.
  template <class ForRank, class ForMachine>
  void cross(const Parts& piece, bool to_owners, ForRank for_rank, ForMachine for_machine) {
    std::vector<nccl::Transfer> transfers;
    for (int rank = 0; rank < roster_.size(); ++rank) {
      if (rank != me() && stands_for(rank) && !at(piece, rank).empty())
        transfers.push_back({rank, for_rank(rank), at(piece, rank).size(), to_owners});
    }
    for (int machine = 0; machine < roster_.machines() && !own(piece).empty(); ++machine) {
      if (machine != roster_.machine())
        transfers.push_back({roster_.gateway(machine, me()), for_machine(machine), own(piece).size(), !to_owners});
    }
    send(transfers);
  }

  void send(const std::vector<nccl::Transfer>& transfers) {
    for (const nccl::Transfer& transfer : transfers) bytes_sent_ += transfer.sends ? transfer.bytes : 0;
    cluster_.collectives().exchange(schedule_, Track::own, call_.description, transfers);
  }

  /// The kernel takes the machines for its ranks.
  void combine(const std::byte* received, std::size_t stride, const std::byte* own_machines,
               std::span<std::byte> output) {
    if (output.empty()) return;
    protocol::ReduceSlabsArgs args{.workspace = call_.context().workspace(),
                                   .received = received,
                                   .received_stride = stride,
                                   .own = own_machines,
                                   .output = output.data(),
                                   .received_pitch = 0,
                                   .own_pitch = 0,
                                   .output_pitch = 0,
                                   .slabs = {1, output.size()},
                                   .op = call_.description.op,
                                   .divisor = roster_.size()};
    args.workspace.comm.rank = roster_.machine();
    args.workspace.comm.size = roster_.machines();
    schedule_.add(exec::Launch{protocol::CommonKernels::reducing_id<protocol::ReduceSlabs>(call_.description.type,
                                                                                           args.op, roster_.machines()),
                               &args, sizeof(args), exec::Ordering::stream, call_.context().copy_blocks(output.size()),
                               protocol::block_threads});
  }

  /// Only the last step counts the collective as done.
  void meet(bool last) {
    const protocol::Barrier::Args args = CollectiveCall(call_, schedule_).for_kernel({nullptr, 0});
    const std::uint32_t piece = last ? 1 : 0;
    schedule_.add(exec::Launch{protocol::CommonKernels::id<protocol::Barrier>(), &args, sizeof(args),
                               exec::Ordering::collective, 1, protocol::warp_size, 2, piece, piece + 1});
  }

  CollectiveCall& call_;
  const bootstrap::Roster& roster_;
  const Cluster& cluster_;
  exec::Schedule own_schedule_;
  exec::Schedule& schedule_;
  int max_blocks_;
  std::size_t bytes_sent_ = 0;
};

Parts by_shards(const CollectiveCall& call, const Checked& array, const protocol::Shards& shards) {
  Parts parts(call.ranks());
  for (int rank = 0; auto& part : parts) {
    part = {array.data + shards.start[rank], shards.bytes(rank)};
    ++rank;
  }
  return parts;
}

/// `order` says whose part comes first, and so on.
Parts in_turn(std::span<std::byte> array, std::size_t share, const std::vector<int>& order) {
  Parts parts(order.size());
  for (std::size_t index = 0; const int rank : order) {
    const protocol::Range range = protocol::share_of(array.size(), share, index++);
    parts[static_cast<std::size_t>(rank)] = array.subspan(range.begin, range.bytes);
  }
  return parts;
}

Parts all_of_root(const CollectiveCall& call, const Checked& array, int root) {
  Parts parts(call.ranks());
  parts[static_cast<std::size_t>(root)] = {array.data, array.bytes};
  return parts;
}

}  // namespace

Choice all_reduce(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks) {
  TwoLevels levels(call, max_blocks);
  if (input.bytes != 0 && input.bytes <= worth_a_crossing / call.ranks()) {
    levels.reduce_everywhere({input.data, input.bytes}, output.data);
    return levels.finish(output);
  }
  // Any rank may own any byte, so they get them in the order that saves the packing.
  const std::vector<int> order = levels.order_for(rank_limit);
  const std::size_t most = levels.piece_bytes(call.ranks()) * call.ranks();
  for (std::size_t done = 0; done < input.bytes; done += most) {
    const std::size_t bytes = std::min(most, input.bytes - done);
    const std::size_t share = round_up(divide_up(bytes, call.ranks()), part_grain);
    const Parts results = in_turn({output.data + done, bytes}, share, order);
    levels.reduce(in_turn({input.data + done, bytes}, share, order), results[call.self()].data());
    levels.gather(results[call.self()].data(), results);
  }
  return levels.finish(output);
}

Choice reduce(CollectiveCall& call, const Checked& input, const Checked& output, int root, int max_blocks) {
  TwoLevels levels(call, max_blocks);
  levels.reduce(all_of_root(call, input, root), output.data);
  return levels.finish(output);
}

Choice reduce_scatter(CollectiveCall& call, const Checked& input, const Checked& output, const protocol::Shards& shards,
                      int max_blocks) {
  TwoLevels levels(call, max_blocks);
  levels.reduce(by_shards(call, input, shards), output.data);
  return levels.finish(output);
}

Choice all_gather(CollectiveCall& call, const Checked& input, const Checked& output, const protocol::Shards& shards,
                  int max_blocks) {
  TwoLevels levels(call, max_blocks);
  levels.gather(input.data, by_shards(call, output, shards));
  return levels.finish(output);
}

Choice broadcast(CollectiveCall& call, const Checked& data, int root, int max_blocks) {
  TwoLevels levels(call, max_blocks);
  levels.gather(data.data, all_of_root(call, data, root));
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
  levels.swap(in_turn({input.data, input.bytes}, share, by_rank), in_turn({output.data, output.bytes}, share, by_rank));
  return levels.finish(output);
}

void barrier(CollectiveCall& call) { TwoLevels(call, 0).finish({nullptr, 0}); }

}  // namespace peerheap::ops::across
