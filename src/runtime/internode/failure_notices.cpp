#include "runtime/internode/failure_notices.hpp"

#include "base/operations.hpp"
#include "base/sizes.hpp"
#include "bootstrap/bytes.hpp"

namespace peerheap::runtime {
namespace {

using bootstrap::Failure;

/// It has a checksum, since a receive that was stopped may have brought a part.
struct Notice {
  std::uint64_t checksum;
  std::array<char, kib - sizeof(checksum)> encoded;

  [[nodiscard]] std::string_view bytes() const { return {encoded.data(), encoded.size()}; }
};

/// Every rank sees a disagreement in a roll call, which messages and halos do not have.
bool is_found_by_all(const Failure& failure) {
  using enum Operation;
  return failure.kind == Failure::Kind::mismatch &&
         std::ranges::none_of(std::array{send, recv, halo_exchange, halo_reverse},
                              [&](Operation operation) { return failure.operation == to_string(operation); });
}

}  // namespace

FailureNotices::FailureNotices(std::shared_ptr<nccl::Comm> comm, bootstrap::HostGroup& host_group,
                               const char* operation)
    : state_(std::make_shared<State>(std::move(comm), host_group.rank_map())) {
  const std::vector<int> partners = state_->rank_map.partners();
  host_group.fail_on_error([&] {
    state_->slots = state_->comm->host_bytes((partners.size() + 1) * sizeof(Notice));
    state_->comm->connect(partners, nccl::WaitPolicy::of(host_group, operation));
  });
}

std::byte* FailureNotices::State::slot(std::size_t index) const { return slots.get() + (index * sizeof(Notice)); }

void FailureNotices::listen(int lost) {
  std::call_once(listened_, [&] {
    const bootstrap::RankMap& rank_map = state_->rank_map;
    std::vector<int> senders = rank_map.partners();
    std::erase_if(senders,
                  [&](int rank) { return lost >= 0 && rank_map.machine_of(rank) != rank_map.machine_of(lost); });
    state_->listening = true;
    nccl::run_in_background(std::nullopt, [state = state_, senders] { state->receive(senders); });
  });
}

void FailureNotices::State::receive(const std::vector<int>& senders) {
  std::vector<nccl::Transfer> receives;
  receives.reserve(senders.size());
  for (const int sender : senders) receives.push_back({sender, slot(receives.size() + 1), sizeof(Notice), false});
  transfer(receives);
  for (const nccl::Transfer& receive : receives) {
    const Notice notice = *reinterpret_cast<const Notice*>(receive.data);
    if (!heard && notice.checksum == bootstrap::fingerprint(notice.bytes())) heard = Failure::decode(notice.bytes());
  }
  listening = false;
}

std::optional<Failure> FailureNotices::heard() const { return state_->listening ? std::nullopt : state_->heard; }

void FailureNotices::announce(const Failure& failure, bool is_death_here) {
  std::call_once(listened_, [] {});
  std::call_once(announced_, [&] {
    nccl::run_in_background(std::nullopt, [state = state_, failure, is_death_here] {
      const auto until = os::Clock::now() + time_limit;
      os::poll_for(2 * time_limit, [&] { return !state->listening; });
      if (!is_found_by_all(failure)) state->send(failure);
      // InfiniBand sends nothing before its receive is posted, though the kernel has ended.
      if (is_death_here) std::this_thread::sleep_until(until);
      state->comm->stop();
    });
  });
}

void FailureNotices::State::send(const Failure& failure) const {
  Failure brief = failure;
  brief.message.resize(std::min(brief.message.size(), sizeof(Notice) - 128));
  Notice& notice = *reinterpret_cast<Notice*>(slot(0));
  brief.encode().copy(notice.encoded.data(), notice.encoded.size());
  notice.checksum = bootstrap::fingerprint(notice.bytes());

  // The machine of a rank that is lost needs no notice, and an error on one connection stops all others.
  const bool has_culprit =
      failure.kind == Failure::Kind::peer_lost && failure.rank >= 0 && failure.rank < rank_map.size();
  const int source = rank_map.machine_of(has_culprit ? failure.rank : rank_map.rank());
  std::vector<nccl::Transfer> sends;
  for (const int partner : rank_map.partners()) {
    if (rank_map.machine_of(partner) != source) sends.push_back({partner, slot(0), sizeof(Notice), true});
  }
  if (!sends.empty()) transfer(sends);
}

/// It goes on in spite of NCCL's errors, since one peer may be dead while another is about to answer.
void FailureNotices::State::transfer(const std::vector<nccl::Transfer>& transfers) const {
  try {
    nccl::WaitPolicy{"a failure's notice", rank_map.rank(), time_limit}.run(
        comm->gpu(), [on = comm, kept = slots, transfers](CUstream_st* stream) { on->transfer(transfers, stream); });
  } catch (const Error&) {
    comm->stop();
  }
}

}  // namespace peerheap::runtime
