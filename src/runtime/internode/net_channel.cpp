#include "runtime/internode/net_channel.hpp"

#include <set>

#include "base/text.hpp"
#include "runtime/internode/kernels.hpp"

namespace peerheap::runtime {
namespace {

using device::detail::Reason;
using kernel::Order;

constexpr os::Duration time_for_nccl_to_stop = std::chrono::seconds(1);

// NCCL also fails in an inter-node transfer that is still queued. The other machine may then have given up on a rank of
// this one, and the kernel that waits for that rank here is about to name it.
constexpr os::Duration time_to_name_a_late_rank = intra_node_margin + os::Duration(500);

/// Only the first counts. Hosts' threads are the word's only writers.
void give_verdict(kernel::ProgressFlag& flag, Reason verdict) {
  kernel::Word none = 0;
  __atomic_compare_exchange_n(&flag.verdict, &none, static_cast<kernel::Word>(verdict), false, __ATOMIC_SEQ_CST,
                              __ATOMIC_SEQ_CST);
}

template <class T>
std::shared_ptr<T> for_each_rank(exec::Executor& executor, const nccl::Comm& comm) {
  return std::reinterpret_pointer_cast<T>(executor.allocate_private(sizeof(T) * static_cast<unsigned>(comm.size())));
}

}  // namespace

NetChannel::NetChannel(std::shared_ptr<nccl::Comm> comm, exec::Executor& executor, const kernel::Handle& handle,
                       const kernel::Progress* progress)
    : comm_(std::move(comm)),
      flag_(
          std::reinterpret_pointer_cast<kernel::ProgressFlag>(executor.allocate_mailbox(sizeof(kernel::ProgressFlag)))),
      steps_on_gpu_(executor.allocate_private(sizeof(kernel::Word))),
      sequence_numbers_(for_each_rank<kernel::SequenceNumbers>(executor, *comm_)),
      headers_(for_each_rank<Headers>(executor, *comm_)),
      handle_(handle),
      progress_(progress),
      connected_(static_cast<std::size_t>(comm_->size())) {}

std::vector<int> NetChannel::unconnected(std::span<const int> peers) const {
  std::set<int> rest;
  for (const int peer : peers) {
    if (!connected_[static_cast<std::size_t>(peer)]) rest.insert(peer);
  }
  return {rest.begin(), rest.end()};
}

void NetChannel::connect(std::span<const int> peers, bootstrap::HostGroup& host_group, const char* operation) const {
  const std::vector<int> rest = unconnected(peers);
  if (rest.empty()) return;
  host_group.fail_on_error([&] { comm_->connect(rest, nccl::WaitPolicy::of(host_group, operation)); });
  for (const int peer : rest) connected_[static_cast<std::size_t>(peer)] = true;
}

void NetChannel::cross(exec::Schedule& schedule, exec::StreamSlot stream_slot,
                       std::span<const kernel::PeerTransfer> peer_transfers, std::vector<nccl::Transfer> transfers,
                       exec::Schedule::Mark after, std::span<const std::byte> payload) const {
  const auto add_launches = [&](kernel::KernelId kernel, exec::Schedule::Mark first_after) {
    for (auto rest = peer_transfers; !rest.empty();) {
      const auto count = static_cast<std::uint32_t>(std::min<std::size_t>(rest.size(), kernel::peer_transfer_limit));
      kernel::InterNodeTransferArgs args{.comm = handle_,
                                         .flag = flag_.get(),
                                         .steps = reinterpret_cast<kernel::Word*>(steps_on_gpu_.get()),
                                         .sequence_numbers = sequence_numbers_.get(),
                                         .progress = progress_,
                                         .payload = payload.data(),
                                         .payload_bytes = static_cast<std::uint32_t>(payload.size()),
                                         .is_last = count == rest.size(),
                                         .first_of_all = peer_transfers.front(),
                                         .count = count,
                                         .peer_transfers = {}};
      std::ranges::copy(rest.first(count), args.peer_transfers);
      rest = rest.subspan(count);
      const int threads = payload.empty() ? int{kernel::peer_transfer_limit} : kernel::block_threads;
      schedule.add(exec::Launch{kernel, &args, sizeof(args), exec::Ordering::stream, 1, threads}, stream_slot,
                   {std::exchange(first_after, exec::Schedule::none)});
    }
  };
  add_launches(kernel::InterNodeKernels::id<kernel::Prologue>(), after);
  schedule.add(exec::ExternalCall{[comm = comm_, flag = flag_, all = std::move(transfers)](CUstream_st* stream) {
                 if (!comm->transfer(all, stream)) give_verdict(*flag, Reason::inter_node_loss);
               }},
               stream_slot);
  add_launches(kernel::InterNodeKernels::id<kernel::Epilogue>(), exec::Schedule::none);
}

void NetChannel::exchange(exec::Schedule& schedule, exec::StreamSlot stream_slot, const Call& call,
                          std::span<const nccl::Transfer> transfers, exec::Schedule::Mark after) const {
  if (transfers.empty()) return;
  std::set<int> peers;
  for (const nccl::Transfer& transfer : transfers) peers.insert(transfer.peer);
  std::vector<kernel::PeerTransfer> peer_transfers;
  std::vector<nccl::Transfer> all;
  for (const int peer : peers) {
    Headers* headers = headers_.get() + peer;
    peer_transfers.push_back({call.pack(), &headers->out, &headers->in, static_cast<std::uint16_t>(peer)});
    all.push_back({peer, reinterpret_cast<std::byte*>(peer_transfers.back().out), sizeof(kernel::CallHeader), true});
    all.push_back({peer, reinterpret_cast<std::byte*>(peer_transfers.back().in), sizeof(kernel::CallHeader), false});
  }
  all.insert(all.end(), transfers.begin(), transfers.end());
  cross(schedule, stream_slot, peer_transfers, std::move(all), after);
}

void NetChannel::swap(exec::Schedule& schedule, exec::StreamSlot stream_slot, const Call& call,
                      std::span<const int> peers, std::span<std::byte> message,
                      const std::function<std::byte*(int)>& place_for) const {
  const auto header_of = [](std::byte* data) { return reinterpret_cast<kernel::CallHeader*>(data) - 1; };
  const std::size_t bytes = sizeof(kernel::CallHeader) + message.size();
  kernel::CallHeader* const out = header_of(message.data());
  std::vector<kernel::PeerTransfer> peer_transfers;
  std::vector<nccl::Transfer> transfers;
  for (const int peer : peers) {
    kernel::CallHeader* const in = header_of(place_for(peer));
    peer_transfers.push_back({.call = call.pack(),
                              .out = peer_transfers.empty() ? out : nullptr,
                              .in = in,
                              .peer = static_cast<std::uint16_t>(peer),
                              .shares_header = true});
    transfers.push_back({peer, reinterpret_cast<std::byte*>(out), bytes, true});
    transfers.push_back({peer, reinterpret_cast<std::byte*>(in), bytes, false});
  }
  cross(schedule, stream_slot, peer_transfers, std::move(transfers));
}

std::optional<bootstrap::Failure> NetChannel::look(int rank, os::Duration timeout) {
  const auto now = os::Clock::now();
  const kernel::Word steps = kernel::load<Order::synchronizing>(&flag_->steps);
  if (std::exchange(steps_, steps) != steps) passed_at_ = now;
  const bool under_way = steps % 2 != 0;
  if (error()) give_verdict(*flag_, Reason::inter_node_loss);
  if (under_way && now > passed_at_ + timeout) give_verdict(*flag_, Reason::inter_node_timeout);

  auto failure = verdict(rank, timeout);
  if (!failure) return std::nullopt;
  if (!judged_at_) judged_at_ = now;
  comm_->stop();
  const auto due =
      under_way ? std::max(*judged_at_, passed_at_) + time_for_nccl_to_stop : *judged_at_ + time_to_name_a_late_rank;
  return now < due ? std::nullopt : std::move(failure);
}

std::optional<bootstrap::Failure> NetChannel::verdict(int rank, os::Duration timeout) const {
  const auto reason = static_cast<Reason>(kernel::load<Order::synchronizing>(&flag_->verdict));
  if (reason == Reason::none || reason == Reason::inter_node_abort) return std::nullopt;
  using Kind = bootstrap::Failure::Kind;
  if (reason == Reason::inter_node_timeout)
    return {
        {Kind::timeout, text("rank ", rank, " timed out after ", seconds(timeout), " waiting for another machine")}};
  return {{.kind = Kind::peer_lost,
           .message = text("rank ", rank, " has lost another machine: NCCL says ", error().value_or("nothing")),
           .awaits_cause = true}};
}

void NetChannel::stop() const noexcept {
  give_verdict(*flag_, Reason::inter_node_abort);
  comm_->stop();
}

}  // namespace peerheap::runtime
