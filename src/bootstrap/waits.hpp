// Who waits for whom among a host group's ranks. Pure logic, on what they have told each other.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/mailbox.hpp"

namespace peerheap::bootstrap {

struct Wait {
  RankSet peers;      // none if it is for a word, or for NCCL
  std::string where;  // such as "all_reduce, collective 3"
  os::Clock::time_point since;
  bool in_collective = false;  // of the kernels
};

/// What one rank says when it is asked.
struct RankWaits {
  std::vector<Wait> waits{};
  std::string refusal{};  // see `last_refusal`

  [[nodiscard]] std::string encode() const;
  static RankWaits decode(std::string_view bytes);
};

/// By rank. One that is stopped gives no answer.
struct Survey {
  std::vector<std::optional<RankWaits>> ranks;
  bool complete;  // all that are still there have answered
  std::function<int(int)> name;

  /// Such as "rank 1 waits for rank 2 in barrier, collective 3".
  [[nodiscard]] std::string describe(int rank) const;

  /// For a Timeout in which `self` waited for `awaited`: follows their waits to a rank that itself waits for nobody,
  /// makes that the rank of the failure, and adds the way there to its message.
  void blame(Failure& timeout, int self, RankSet awaited) const;
};

/// A call that was refused on one rank alone is a common reason why the others wait. So the process keeps the last.
void note_refusal(const std::string& message);

/// Such as ", and 61 s ago its process had a call refused (all_reduce: ...)"; empty if there has been none.
std::string last_refusal();

}  // namespace peerheap::bootstrap
