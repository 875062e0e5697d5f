// How ranks find out who waits for whom. Nothing is sent until a wait has been long.
#include <bit>

#include <algorithm>
#include <utility>
#include "base/text.hpp"
#include "bootstrap/host_group.hpp"

namespace peerheap::bootstrap {
namespace {

/// Gives each peer `rank` the number `numbers[rank]`.
void renumber(std::vector<Wait>& waits, const std::vector<int>& numbers) {
  for (Wait& wait : waits) {
    RankSet peers = 0;
    for (std::size_t rank = 0; rank < numbers.size(); ++rank)
      peers |= contains(wait.peers, static_cast<int>(rank)) ? only(numbers[rank]) : 0;
    wait.peers = peers;
  }
}

}  // namespace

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
  for (int rank = 0; std::cmp_less(rank, names_in_job_.size()); ++rank) {
    if (rank != member(rank_)) tell(rank, {.kind = Message::Kind::question, .host_group = id(), .round = question});
  }
  return question;
}

Survey HostGroup::survey(std::uint64_t question) const {
  std::vector<int> order = members_;
  std::vector<int> places;
  for (int rank = 0; std::cmp_less(rank, names_in_job_.size()); ++rank) {
    places.push_back(static_cast<int>(std::ranges::find(order, rank) - order.begin()));
    if (std::cmp_equal(places.back(), order.size())) order.push_back(rank);
  }
  const auto name_of = [this, order](int place) {
    return place < size() ? name(place)
                          : names_in_job_.at(static_cast<std::size_t>(order.at(static_cast<std::size_t>(place))));
  };
  Survey all{std::vector<std::optional<RankWaits>>(order.size()), size(), name_of, only(rank_)};
  transport_->mailbox().with(id(), [&](const Inbox& inbox) {
    for (std::size_t place = 0; place < order.size(); ++place) {
      const auto said = inbox.answers.find(order[place]);
      if (said != inbox.answers.end() && said->second.round >= question)
        renumber(all.ranks[place].emplace(RankWaits::decode(said->second.body)).waits, places);
      if (contains(inbox.left | inbox.disconnected, order[place])) all.gone |= only(static_cast<int>(place));
    }
  });
  return all;
}

Survey HostGroup::await_survey() {
  const std::uint64_t question = begin_survey();
  os::poll_for(time_to_reply, [&] { return survey(question).complete(); });
  return survey(question);
}

void HostGroup::show_waits(std::function<std::vector<Wait>()> waits) {
  transport_->mailbox().with(id(), [&](Inbox& inbox) {
    inbox.waits = nullptr;
    if (!waits) return;
    for (const int rank : members_) inbox.members |= only(rank);
    inbox.waits = [this, waits = std::move(waits)] {
      std::vector<Wait> all = waits();
      renumber(all, members_);
      return all;
    };
  });
}

void HostGroup::reply() {
  for (const auto& [asker, round] : transport_->mailbox().take_questions()) {
    const auto [sender, host_group] = asker;
    const RankWaits waits{transport_->mailbox().waits(sender, host_group), last_refusal()};
    tell(sender, {.kind = Message::Kind::answer, .host_group = host_group, .round = round, .body = waits.encode()});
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
      if (!wait.in_collective || wait.elsewhere || !contains(wait.peers, rank_) || wait.since > long_ago || !is_idle_())
        continue;
      return fail({Failure::Kind::mismatch,
                   text("ranks disagree: rank ", name(), " called ", operation, ", and rank ", name(peer), " called ",
                        wait.where),
                   name(peer), operation});
    }
  }
}

}  // namespace peerheap::bootstrap
