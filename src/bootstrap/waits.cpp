#include "bootstrap/waits.hpp"

#include <bit>
#include <deque>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "bootstrap/status.hpp"

namespace peerheap::bootstrap {
namespace {

struct Refusal {
  std::mutex mutex;
  std::string message;
  os::Clock::time_point time;
};

RankSet awaited_by(const std::optional<RankWaits>& rank) {
  RankSet all = 0;
  if (!rank) return all;
  for (const Wait& wait : rank->waits) all |= wait.peers;
  return all;
}

std::string list_in(const Survey& survey, RankSet ranks) {
  const RankSet inside = ranks & first_ranks(survey.members);
  if (inside == ranks) return rank_list(ranks, survey.name);
  return text(inside != 0 ? rank_list(inside, survey.name) + " and " : "", "the job's ",
              rank_list(ranks & ~inside, survey.name));
}

}  // namespace

std::string RankWaits::encode() const {
  std::string bytes = pack(refusal);
  for (const Wait& wait : waits)
    bytes += pack(wait.peers, wait.where, wait.since.time_since_epoch().count(), wait.in_collective, wait.elsewhere);
  return bytes;
}

RankWaits RankWaits::decode(std::string_view bytes) {
  Reader in(bytes);
  RankWaits all{.refusal = in.get<std::string>()};
  while (!in.at_end()) {
    all.waits.push_back({in.get<RankSet>(), in.get<std::string>(),
                         os::Clock::time_point(os::Clock::duration(in.get<os::Clock::rep>())), in.get<bool>(),
                         in.get<bool>()});
  }
  return all;
}

bool Survey::complete() const {
  RankSet wanted = first_ranks(members);
  RankSet answered = 0;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    wanted |= awaited_by(ranks[rank]);
    if (ranks[rank]) answered |= only(static_cast<int>(rank));
  }
  return (wanted & ~answered & ~gone) == 0;
}

std::string Survey::describe(int rank) const {
  const auto& said = ranks[static_cast<std::size_t>(rank)];
  if (!said) return list_in(*this, only(rank)) + " does not answer";
  std::string waits;
  for (const Wait& wait : said->waits) {
    waits += text(waits.empty() ? "" : ", and", wait.peers != 0 ? " for " + list_in(*this, wait.peers) : "", " in ",
                  wait.where, wait.elsewhere ? " of another communicator" : "");
  }
  return text(list_in(*this, only(rank)), " waits", waits.empty() ? " for nobody" : waits, said->refusal);
}

void Survey::blame(Failure& timeout, int self, RankSet awaited) const {
  struct Chain {
    int end;
    int last_member;
    std::string words;
  };
  std::deque<Chain> open;
  RankSet seen = only(self);
  const auto extend = [&](const Chain& chain, RankSet next) {
    for (RankSet rest = next & ~seen & first_ranks(static_cast<int>(ranks.size())); rest != 0; rest &= rest - 1) {
      const int rank = std::countr_zero(rest);
      open.push_back({rank, rank < members ? rank : chain.last_member,
                      chain.words + (chain.words.empty() ? "" : "; ") + describe(rank)});
    }
    seen |= next;
  };
  Chain chain{self, self, ""};
  for (extend(chain, awaited & first_ranks(members)); !open.empty(); open.pop_front()) {
    chain = open.front();
    const RankSet next = awaited_by(ranks[static_cast<std::size_t>(chain.end)]) & ~only(chain.end);
    if (next == 0) {
      timeout.rank = name(chain.last_member);
      timeout.message += text(". The cause is ", list_in(*this, only(chain.end)), ": ", chain.words);
      return;
    }
    extend(chain, next);
  }
  if (!chain.words.empty()) timeout.message += ". The ranks wait for each other: " + chain.words;
}

void note_refusal(const std::string& message) {
  auto& last = os::per_process<Refusal>();
  const std::scoped_lock lock(last.mutex);
  last.message = message.substr(0, 400);
  last.time = os::Clock::now();
}

std::string last_refusal() {
  auto& last = os::per_process<Refusal>();
  const std::scoped_lock lock(last.mutex);
  if (last.message.empty()) return "";
  const auto age = std::chrono::round<std::chrono::seconds>(os::Clock::now() - last.time);
  return text(", and ", seconds(age), " ago its process had a call refused (", last.message, ')');
}

}  // namespace peerheap::bootstrap
