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

}  // namespace

std::string RankWaits::encode() const {
  std::string bytes = pack(refusal);
  for (const Wait& wait : waits)
    bytes += pack(wait.peers, wait.where, wait.since.time_since_epoch().count(), wait.in_collective);
  return bytes;
}

RankWaits RankWaits::decode(std::string_view bytes) {
  Reader in(bytes);
  RankWaits all{.refusal = in.get<std::string>()};
  while (!in.at_end()) {
    all.waits.push_back({in.get<RankSet>(), in.get<std::string>(),
                         os::Clock::time_point(os::Clock::duration(in.get<os::Clock::rep>())), in.get<bool>()});
  }
  return all;
}

std::string Survey::describe(int rank) const {
  const auto& said = ranks[static_cast<std::size_t>(rank)];
  if (!said) return text("rank ", name(rank), " does not answer");
  std::string waits;
  for (const Wait& wait : said->waits) {
    waits += text(waits.empty() ? "" : ", and", wait.peers != 0 ? " for " + rank_list(wait.peers, name) : "", " in ",
                  wait.where);
  }
  return text("rank ", name(rank), " waits", waits.empty() ? " for nobody" : waits, said->refusal);
}

void Survey::blame(Failure& timeout, int self, RankSet awaited) const {
  std::deque<std::pair<int, std::string>> open;  // ranks, and the ways to them
  RankSet seen = only(self);
  const auto reach = [&](RankSet next, const std::string& way) {
    for (RankSet rest = next & ~seen & first_ranks(static_cast<int>(ranks.size())); rest != 0; rest &= rest - 1)
      open.emplace_back(std::countr_zero(rest), way + (way.empty() ? "" : "; ") + describe(std::countr_zero(rest)));
    seen |= next;
  };
  std::string way;
  for (reach(awaited, ""); !open.empty(); open.pop_front()) {
    const int rank = open.front().first;
    way = open.front().second;
    const RankSet next = awaited_by(ranks[static_cast<std::size_t>(rank)]) & ~only(rank);
    if (next == 0) {
      timeout.rank = name(rank);
      timeout.message += text(". The cause is rank ", name(rank), ": ", way);
      return;
    }
    reach(next, way);
  }
  if (!way.empty()) timeout.message += ". The ranks wait for each other: " + way;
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
