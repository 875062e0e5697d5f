#include "runtime/status_reporter.hpp"

#include "base/text.hpp"
#include "kernel/message_call.hpp"
#include "runtime/call.hpp"

namespace peerheap::runtime {
namespace {

using device::detail::Order;
using device::detail::Word;

// A wait is not seen at every look: those for one peer overwrite each other, and processes on one GPU take turns.
constexpr os::Duration time_to_forget{100};
constexpr os::Duration time_to_count{40};

// A failure ends the looks. The waits that it has ended explain the timeouts of others only for a moment.
constexpr os::Duration time_after_failure{1000};

Operation operation_of(Word wait) { return Call::unpack({{wait, 0, 0, 0}}).operation; }

std::string name_wait(Word wait) {
  const Call call = Call::unpack({{wait, 0, 0, 0}});
  const Operation operation = call.operation;
  if (operation == Operation::wait_value) return to_string(operation);
  if (operation == Operation::signal_pad) return text("a signal pad's channel ", call.channel);
  if (operation == Operation::send || operation == Operation::recv) {
    const kernel::p2p::MessageWait message{wait};
    return text(to_string(operation), message.from_any() ? "(from any rank, tag " : "(tag ", message.tag(), "), ",
                name_step(operation, message.number()));
  }
  const std::string step = name_step(operation, (wait & device::detail::wait_sequence_bits) >> 8);
  if (is_collective(operation)) return text(to_string(operation), ", ", step);
  return text(to_string(operation), "(channel ", call.channel, "), ", step);
}

}  // namespace

StatusReporter::StatusReporter(bootstrap::HostGroup& host_group, device::detail::Status& words, const Cluster* cluster)
    : host_group_(host_group), words_(words), cluster_(cluster) {
  host_group_.show_waits([this] { return waits(); });
  host_group_.also_show(this);
}

StatusReporter::~StatusReporter() {
  host_group_.also_show(nullptr);
  host_group_.show_waits(nullptr);
}

void StatusReporter::look() {
  looked_at_ = os::Clock::now();
  const std::scoped_lock lock(mutex_);
  for (int local_rank = 0; local_rank < host_group_.size(); ++local_rank) {
    const Word wait = device::detail::load<Order::relaxed>(&words_.waits[local_rank]);
    if (wait == 0) continue;
    device::detail::store<Order::relaxed>(&words_.waits[local_rank], 0);
    const auto now = os::Clock::now();
    seen_.try_emplace(wait, Seen{now, {}}).first->second.last[local_rank] = now;
  }
  for (auto& [wait, seen] : seen_)
    std::erase_if(seen.last, [](const auto& peer) { return os::Clock::now() > peer.second + time_to_forget; });
  std::erase_if(seen_, [](const auto& entry) { return entry.second.last.empty(); });
}

std::vector<bootstrap::Wait> StatusReporter::kernels_waits() const {
  const std::scoped_lock lock(mutex_);
  std::vector<bootstrap::Wait> all;
  for (const auto& [wait, seen] : seen_) {
    bootstrap::RankSet peers = 0;
    for (const auto& [local_rank, last] : seen.last)
      peers |= last >= seen.first + time_to_count ? bootstrap::only(local_rank) : 0;
    const bool is_for_any = operation_of(wait) == Operation::recv && kernel::p2p::MessageWait{wait}.from_any();
    if (peers != 0)
      all.push_back({is_for_any ? 0 : peers & ~bootstrap::only(host_group_.rank()), name_wait(wait), seen.first,
                     is_collective(operation_of(wait))});
  }
  return all;
}

std::vector<bootstrap::Wait> StatusReporter::waits() const {
  std::vector<bootstrap::Wait> all;
  if (os::Clock::now() < looked_at_.load() + time_after_failure) all = kernels_waits();
  if (const auto of_host = host_group_.host_wait()) all.push_back(*of_host);
  return all;
}

std::optional<os::Clock::time_point> StatusReporter::waiting_since() const {
  const auto of_host = host_group_.host_wait();
  auto since = of_host ? std::optional(of_host->since) : std::nullopt;
  const std::scoped_lock lock(mutex_);
  for (const auto& [wait, seen] : seen_) {
    if (operation_of(wait) != Operation::wait_value && operation_of(wait) != Operation::signal_pad)
      since = std::min(since.value_or(seen.first), seen.first);
  }
  return since;
}

void StatusReporter::show(bootstrap::RankStatus& status) {
  status.calls = flight_recorder.describe();
  for (const bootstrap::Wait& wait : kernels_waits()) {
    const std::string whom =
        bootstrap::rank_list(wait.peers, [this](int local_rank) { return host_group_.name(local_rank); });
    status.add(text("waits", wait.peers != 0 ? " for " + whom : "", " in ", wait.where));
  }
  if (cluster_ != nullptr && cluster_->is_transferring()) status.add("waits for another machine");
  const std::scoped_lock lock(mutex_);
  if (status.doing.empty() && !seen_.empty()) status.add("is running: its waits come and go");
}

}  // namespace peerheap::runtime
