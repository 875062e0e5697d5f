#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace peerheap::bootstrap {

/// Which machine each rank of a communicator is on, as one of them sees it. Machines are numbered in the order of their
/// first ranks. A local rank is a rank's number among those of its machine, which is all that kernels know of it.
class RankMap {
 public:
  /// Ranks are on one machine if their `hosts` are equal.
  template <class Host>
  RankMap(const std::vector<Host>& hosts, int rank) : rank_(rank) {
    std::map<Host, int> numbers;
    for (const Host& host : hosts) {
      const auto [entry, is_new] = numbers.emplace(host, machines());
      if (is_new) members_.emplace_back();
      const int machine = entry->second;
      auto& members = members_[static_cast<std::size_t>(machine)];
      places_.push_back({machine, static_cast<int>(members.size())});
      members.push_back(size() - 1);
    }
  }

  static RankMap of_one_machine(int size, int rank) { return {std::vector<int>(static_cast<std::size_t>(size)), rank}; }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(places_.size()); }
  [[nodiscard]] int machines() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] int machine() const { return machine_of(rank_); }
  [[nodiscard]] int machine_of(int rank) const { return places_[static_cast<std::size_t>(rank)].machine; }
  [[nodiscard]] int local_rank_of(int rank) const { return places_[static_cast<std::size_t>(rank)].local_rank; }
  [[nodiscard]] bool is_local(int rank) const { return machine_of(rank) == machine(); }

  /// By local rank.
  [[nodiscard]] const std::vector<int>& ranks_on(int machine) const {
    return members_[static_cast<std::size_t>(machine)];
  }

  /// The rank of `machine` that stands for `rank` there: itself on its own, and else the one with the same local rank,
  /// or wrapped round if there are fewer. So traffic stays on the network's rails.
  [[nodiscard]] int gateway(int machine, int rank) const {
    return ranks_on(machine)[static_cast<std::size_t>(local_rank_of(rank)) % ranks_on(machine).size()];
  }

  /// The ranks of other machines that are this rank's gateways, or whose gateway it is, by machine and then by rank.
  [[nodiscard]] std::vector<int> partners() const {
    std::vector<int> all;
    for (int other = 0; other < machines(); ++other) {
      if (other == machine()) continue;
      for (const int rank : ranks_on(other)) {
        if (gateway(machine(), rank) == rank_ || gateway(other, rank_) == rank) all.push_back(rank);
      }
    }
    return all;
  }

  [[nodiscard]] bool has_equal_machines() const {
    return std::ranges::all_of(members_, [&](const auto& ranks) { return ranks.size() == members_.front().size(); });
  }

 private:
  struct Place {
    int machine;
    int local_rank;
  };

  int rank_;
  std::vector<Place> places_;
  std::vector<std::vector<int>> members_;
};

}  // namespace peerheap::bootstrap
