#include "runtime/internode/roll_call.hpp"

#include "base/sizes.hpp"

namespace peerheap::runtime {
namespace {

/// Every collective sends this much, so it must cost little beside a hop's latency.
std::size_t payload_room(const bootstrap::RankMap& rank_map) {
  if (!rank_map.has_equal_machines()) return 0;
  return round_down(std::min(16 * kib, 256 * kib / static_cast<unsigned>(rank_map.size())), RollCall::header_bytes);
}

}  // namespace

RollCall::RollCall(const bootstrap::RankMap& rank_map, exec::Executor& executor)
    : partners_(rank_map.partners()),
      rank_(rank_map.rank()),
      own_slot_(static_cast<std::size_t>(
          std::ranges::count_if(partners_, [&](int rank) { return rank_map.machine_of(rank) < rank_map.machine(); }))),
      stride_(header_bytes + payload_room(rank_map)),
      memory_(executor.allocate_private(2 * (partners_.size() + 1) * stride_)) {}

void RollCall::add(const NetChannel& channel, exec::Schedule& schedule, const Call& call,
                   std::span<const std::byte> payload) const {
  const auto header_at = [](std::byte* slot) { return reinterpret_cast<kernel::CallHeader*>(slot); };
  std::vector<kernel::PeerTransfer> peer_transfers;
  std::vector<nccl::Transfer> transfers;
  for (std::size_t index = 0; index < partners_.size(); ++index) {
    const int peer = partners_[index];
    std::byte* in = inbox() + ((index < own_slot_ ? index : index + 1) * stride_);
    std::byte* out = in + ((partners_.size() + 1) * stride_);
    peer_transfers.push_back({call.pack(), header_at(out), header_at(in), static_cast<std::uint16_t>(peer)});
    transfers.insert(transfers.end(), {{peer, out, stride_, true}, {peer, in, stride_, false}});
  }
  // This rank's own payload is written as if it were sent, straight into the inbox.
  if (!payload.empty())
    peer_transfers.push_back(
        {call.pack(), header_at(inbox() + (own_slot_ * stride_)), nullptr, static_cast<std::uint16_t>(rank_)});
  channel.cross(schedule, exec::StreamSlot::own, peer_transfers, std::move(transfers), exec::Schedule::none, payload);
}

}  // namespace peerheap::runtime
