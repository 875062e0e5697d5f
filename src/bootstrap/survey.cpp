// How a host group's ranks find out who waits for whom. Nothing is sent until a wait has been long.
#include <bit>

#include "base/text.hpp"
#include "bootstrap/host_group.hpp"

namespace peerheap::bootstrap {

void HostGroup::note_wait(const char* operation, RankSet ranks) {
  if (!host_wait()) waiting_since_ = os::Clock::now();
  waiting_in_ = operation;
  waiting_for_ = ranks;
  waited_at_ = os::Clock::now();
}

std::optional<Wait> HostGroup::host_wait() const {
  const auto noted = waited_at_.load();
  if (noted == os::Clock::time_point() || os::Clock::now() > noted + time_to_reply + (10 * os::interrupt_period))
    return std::nullopt;
  return Wait{waiting_for_, waiting_in_.load(), waiting_since_};
}

std::uint64_t HostGroup::begin_survey() {
  const std::uint64_t question = ++questions_;
  tell_others({.kind = Message::Kind::question, .host_group = id(), .round = question});
  return question;
}

Survey HostGroup::survey(std::uint64_t question) const {
  Survey all{std::vector<std::optional<RankWaits>>(members_.size()), true,
             [this](int local_rank) { return name(local_rank); }};
  transport_->mailbox().with(id(), [&](const Inbox& inbox) {
    for (int peer = 0; peer < size(); ++peer) {
      const auto said = inbox.answers.find(member(peer));
      if (said != inbox.answers.end() && said->second.round >= question) {
        all.ranks[static_cast<std::size_t>(peer)] = RankWaits::decode(said->second.body);
      } else if (peer != rank_ && !contains(inbox.left | inbox.disconnected, member(peer))) {
        all.complete = false;
      }
    }
  });
  return all;
}

Survey HostGroup::await_survey() {
  const std::uint64_t question = begin_survey();
  os::poll_for(time_to_reply, [&] { return survey(question).complete; });
  return survey(question);
}

void HostGroup::reply(const std::function<RankWaits()>& waits) {
  for (const auto& [sender, round] :
       transport_->mailbox().with(id(), [](Inbox& inbox) { return std::exchange(inbox.questions, {}); })) {
    transport_->send(sender,
                     {.kind = Message::Kind::answer, .host_group = id(), .round = round, .body = waits().encode()},
                     os::Clock::now());
  }
}

// A peer whose collective has long been waiting for this rank, which has none queued, made another call than this one.
void HostGroup::look_for_mixed_collectives(const char* operation, RankSet missing) {
  if (!is_idle_ || !is_idle_()) return;
  const auto long_ago = os::Clock::now() - std::chrono::seconds(1);
  const Survey all = await_survey();
  for (; missing != 0; missing &= missing - 1) {
    const int peer = std::countr_zero(missing);
    const RankWaits theirs = all.ranks[static_cast<std::size_t>(peer)].value_or(RankWaits{});
    for (const Wait& wait : theirs.waits) {
      if (!wait.in_collective || !contains(wait.peers, rank_) || wait.since > long_ago || !is_idle_()) continue;
      return fail({Failure::Kind::mismatch,
                   text("ranks disagree: rank ", name(), " called ", operation, ", and rank ", name(peer), " called ",
                        wait.where),
                   name(peer), operation});
    }
  }
}

}  // namespace peerheap::bootstrap
