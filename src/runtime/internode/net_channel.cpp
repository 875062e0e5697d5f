#include "runtime/internode/net_channel.hpp"

#include "base/text.hpp"
#include "runtime/internode/kernels.hpp"

namespace peerheap::ops {
namespace {

using device::detail::Reason;
using protocol::Order;

constexpr os::Duration time_for_nccl_to_stop = std::chrono::seconds(1);

// NCCL also fails in a crossing that is still queued. The other machine may then have given up on a rank of this one,
// and the kernel that waits for that rank here is about to name it.
constexpr os::Duration time_to_name_a_late_rank = extra_patience_within_a_machine + os::Duration(500);

/// Only the first counts. Hosts' threads are the word's only writers.
void give_verdict(protocol::Gate& gate, Reason verdict) {
  protocol::Word none = 0;
  __atomic_compare_exchange_n(&gate.verdict, &none, static_cast<protocol::Word>(verdict), false, __ATOMIC_SEQ_CST,
                              __ATOMIC_SEQ_CST);
}

}  // namespace

Lane::Lane(std::shared_ptr<nccl::Comm> comm, exec::Executor& executor, const protocol::Handle& handle,
           const protocol::Progress* progress)
    : comm_(std::move(comm)),
      gate_(std::reinterpret_pointer_cast<protocol::Gate>(executor.allocate_mailbox(sizeof(protocol::Gate)))),
      private_(std::reinterpret_pointer_cast<Private>(executor.allocate_private(sizeof(Private)))),
      handle_(handle),
      progress_(progress) {}

void Lane::cross(exec::Schedule& schedule, exec::Track track, std::span<const protocol::Leg> legs,
                 std::vector<nccl::Transfer> transfers, exec::Schedule::Mark after) const {
  protocol::CrossingArgs args{
      handle_, gate_.get(), &private_->stamps, progress_, static_cast<std::uint32_t>(legs.size()), {}};
  std::ranges::copy(legs, args.legs);
  const auto launch = [&](protocol::KernelId kernel) {
    return exec::Launch{kernel, &args, sizeof(args), exec::Ordering::stream, 1, protocol::leg_limit};
  };
  schedule.add(launch(protocol::InterNodeKernels::id<protocol::Depart>()), track, {after});
  schedule.add(exec::Foreign{[comm = comm_, gate = gate_, all = std::move(transfers)](CUstream_st* stream) {
                 if (!comm->transfer(all, stream)) give_verdict(*gate, Reason::far_loss);
               }},
               track);
  schedule.add(launch(protocol::InterNodeKernels::id<protocol::Arrive>()), track);
}

void Lane::exchange(exec::Schedule& schedule, exec::Track track, const Call& call,
                    std::span<const nccl::Transfer> transfers, bootstrap::RankSet peers,
                    exec::Schedule::Mark after) const {
  for (const nccl::Transfer& transfer : transfers) peers |= bootstrap::only(transfer.peer);
  if (peers == 0) return;
  std::vector<protocol::Leg> legs;
  std::vector<nccl::Transfer> all;
  for (int peer = 0; peer < rank_limit; ++peer) {
    if (!bootstrap::contains(peers, peer)) continue;
    legs.push_back({call.pack(), private_->out + peer, private_->in + peer, static_cast<std::uint8_t>(peer)});
    all.push_back({peer, reinterpret_cast<std::byte*>(legs.back().out), sizeof(protocol::Ticket), true});
    all.push_back({peer, reinterpret_cast<std::byte*>(legs.back().in), sizeof(protocol::Ticket), false});
  }
  all.insert(all.end(), transfers.begin(), transfers.end());
  cross(schedule, track, legs, std::move(all), after);
}

std::optional<bootstrap::Failure> Lane::look(int rank, os::Duration timeout) {
  const auto now = os::Clock::now();
  const protocol::Word passages = protocol::load<Order::synchronizing>(&gate_->passages);
  if (std::exchange(passages_, passages) != passages) passed_at_ = now;
  const bool under_way = passages % 2 != 0;
  if (error()) give_verdict(*gate_, Reason::far_loss);
  if (under_way && now > passed_at_ + timeout) give_verdict(*gate_, Reason::far_timeout);

  auto failure = verdict(rank, timeout);
  if (!failure) return std::nullopt;
  if (!judged_at_) judged_at_ = now;
  comm_->stop();
  const auto due =
      under_way ? std::max(*judged_at_, passed_at_) + time_for_nccl_to_stop : *judged_at_ + time_to_name_a_late_rank;
  return now < due ? std::nullopt : std::move(failure);
}

std::optional<bootstrap::Failure> Lane::verdict(int rank, os::Duration timeout) const {
  const auto reason = static_cast<Reason>(protocol::load<Order::synchronizing>(&gate_->verdict));
  if (reason == Reason::none || reason == Reason::far_abort) return std::nullopt;
  using Kind = bootstrap::Failure::Kind;
  if (reason == Reason::far_timeout)
    return {
        {Kind::timeout, text("rank ", rank, " timed out after ", seconds(timeout), " waiting for another machine")}};
  return {{Kind::peer_lost, text("rank ", rank, " has lost another machine: NCCL says ", error().value_or("nothing"))}};
}

void Lane::stop() const noexcept {
  give_verdict(*gate_, Reason::far_abort);
  comm_->stop();
}

}  // namespace peerheap::ops
