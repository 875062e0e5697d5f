#include "ops/common/hierarchical.hpp"

#include <numeric>

#include "kernel/kernels.hpp"

namespace peerheap::ops::internode {

using exec::StreamSlot;

Hierarchical::Hierarchical(CollectiveCall& whole, int block_limit, Opening opening, std::span<const std::byte> payload)
    : call(whole),
      rank_map(whole.context().rank_map()),
      schedule(whole.recording != nullptr ? *whole.recording : own_schedule_),
      max_blocks(block_limit),
      cluster_(*whole.context().cluster()),
      bytes_sent_(payload.size() * static_cast<unsigned>(rank_map.machines() - 1)) {
  // Which buffer an array lies in does not matter here, since no peer reaches it.
  call.description.input = 0;
  call.description.blocks = static_cast<std::uint16_t>(std::min(max_blocks, kernel::block_limit));
  call.description.algorithm = Algorithm::two_shot;
  cluster_.roll_call().add(cluster_.collectives(), schedule, call.description, payload);
  if (opening == Opening::meeting) meet(/*last=*/false);
}

CollectiveCall Hierarchical::step(bool is_last) {
  has_ended_ = is_last;
  return {call, schedule, is_last};
}

exec::Schedule::Mark Hierarchical::beside(const std::function<void()>& work) {
  schedule.wait(stream_slot_ = StreamSlot::side, schedule.last());
  work();
  stream_slot_ = StreamSlot::own;
  return schedule.last();
}

std::vector<int> Hierarchical::order_for(int local_ranks) const {
  std::vector<int> ranks(static_cast<std::size_t>(rank_map.size()));
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) {
    return std::pair(rank_map.local_rank_of(rank) % local_ranks, rank_map.local_rank_of(rank));
  });
  return ranks;
}

std::size_t Hierarchical::piece_bytes(std::size_t parts, std::size_t at_once) const {
  return round_down(scratch_bytes() / at_once / ((2 * parts) + static_cast<std::size_t>(rank_map.machines())),
                    part_grain);
}

void Hierarchical::for_each_piece(const Parts& parts,
                                  const std::function<void(const Parts&, std::size_t, std::size_t)>& function) const {
  const auto busy =
      static_cast<std::size_t>(std::ranges::count_if(parts, [](const auto& part) { return !part.empty(); }));
  const std::size_t most = piece_bytes(busy);
  const std::size_t longest = std::ranges::max(parts, {}, &std::span<std::byte>::size).size();
  for (std::size_t done = 0; done < longest; done += most) function(cut(parts, done, most), done, busy * most);
}

std::pair<std::vector<std::size_t>, std::size_t> Hierarchical::local_shares(const Packing& packing, const Parts& piece,
                                                                            std::size_t unit) const {
  std::vector<std::size_t> counts(static_cast<std::size_t>(call.context().size()));
  std::size_t first = packing.bytes();
  for (int rank = 0; rank < rank_map.size(); ++rank) {
    counts[static_cast<std::size_t>(rank_map.local_rank_of(rank)) % counts.size()] += at(piece, rank).size() / unit;
    if (stands_for(rank)) first = std::min(first, packing.offset(rank));
  }
  return {counts, first};
}

void Hierarchical::cross(const Parts& piece, bool to_owners, const Address& for_rank, const Address& for_machine) {
  std::vector<nccl::Transfer> transfers;
  for (int rank = 0; rank < rank_map.size(); ++rank) {
    if (rank != me() && stands_for(rank) && !at(piece, rank).empty())
      transfers.push_back({rank, for_rank(rank), at(piece, rank).size(), to_owners});
  }
  for (int machine = 0; machine < rank_map.machines() && !own(piece).empty(); ++machine) {
    if (machine != rank_map.machine())
      transfers.push_back({rank_map.gateway(machine, me()), for_machine(machine), own(piece).size(), !to_owners});
  }
  send(transfers);
}

void Hierarchical::send(const std::vector<nccl::Transfer>& transfers) {
  for (const nccl::Transfer& transfer : transfers) bytes_sent_ += transfer.sends ? transfer.bytes : 0;
  cluster_.collectives().exchange(schedule, stream_slot_, call.description, transfers);
}

void Hierarchical::swap(std::span<std::byte> message, const Address& for_machine) {
  const std::vector<int> rail = rank_map.partners();
  bytes_sent_ += rail.size() * message.size();
  cluster_.collectives().swap(schedule, stream_slot_, call.description, rail, message,
                              [&](int peer) { return for_machine(rank_map.machine_of(peer)); });
}

/// The kernel takes the machines for its ranks.
void Hierarchical::combine(const std::byte* received, std::size_t stride, const std::byte* own_machines,
                           std::span<std::byte> output) {
  if (output.empty()) return;
  kernel::ReduceSlabsArgs args{.workspace = call.context().workspace(),
                               .received = received,
                               .received_stride = stride,
                               .own = own_machines,
                               .output = output.data(),
                               .received_pitch = 0,
                               .own_pitch = 0,
                               .output_pitch = 0,
                               .slabs = {1, output.size()},
                               .arithmetic = {call.description.op, call.description.type()},
                               .divisor = rank_map.size()};
  args.workspace.comm.rank = rank_map.machine();
  args.workspace.comm.size = rank_map.machines();
  schedule.add(exec::Launch{kernel::CommonKernels::reducing_id<kernel::ReduceSlabs>(
                                call.description.type(), call.description.op, rank_map.machines()),
                            &args, sizeof(args), exec::Ordering::stream, call.context().copy_blocks(output.size()),
                            kernel::block_threads},
               stream_slot_);
}

Choice Hierarchical::finish(const Checked& output) {
  if (!has_ended_) meet(/*last=*/true);
  add_poison(call, schedule, output, StreamSlot::own, exec::Schedule::none);
  if (call.recording == nullptr) call.launch(std::move(own_schedule_));
  return {Algorithm::two_shot, call.context().block_cap(max_blocks), bytes_sent_};
}

/// Only the last step counts the collective as done.
void Hierarchical::meet(bool last) {
  const kernel::Barrier::Args args = CollectiveCall(call, schedule).for_kernel({nullptr, 0});
  const std::uint32_t piece = last ? 1 : 0;
  schedule.add(exec::Launch{kernel::CommonKernels::id<kernel::Barrier>(), &args, sizeof(args),
                            exec::Ordering::collective, 1, kernel::warp_size, 2, piece, piece + 1});
}

Parts by_shards(const CollectiveCall& call, const Checked& array, const ShardSizes& shards) {
  Parts parts(call.ranks());
  for (int rank = 0; auto& part : parts) {
    part = {array.data + shards.start(rank), shards.bytes(rank)};
    ++rank;
  }
  return parts;
}

Parts in_turn(std::span<std::byte> array, std::size_t share, const std::vector<int>& order) {
  Parts parts(order.size());
  for (std::size_t index = 0; const int rank : order) {
    const kernel::Range range = kernel::share_of(array.size(), share, index++);
    parts[static_cast<std::size_t>(rank)] = array.subspan(range.begin, range.bytes);
  }
  return parts;
}

Parts all_of_root(const CollectiveCall& call, const Checked& array, int root) {
  Parts parts(call.ranks());
  parts[static_cast<std::size_t>(root)] = {array.data, array.bytes};
  return parts;
}

}  // namespace peerheap::ops::internode
