// Who waits for whom among a job's ranks on one machine. Pure logic, on what they have told each other.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/os/wait.hpp"
#include "bootstrap/failure.hpp"
#include "bootstrap/rank_set.hpp"

namespace peerheap::bootstrap {

struct Wait {
  RankSet peers;      // none if it is for a word, or for NCCL
  std::string where;  // such as "all_reduce, collective 3"
  os::Clock::time_point since;
  bool in_collective = false;  // of the kernels
  bool elsewhere = false;      // in another communicator than the one that asks
};

/// What one rank says when it is asked.
struct RankWaits {
  std::vector<Wait> waits{};
  std::string refusal{};  // see `last_refusal`

  [[nodiscard]] std::string encode() const;
  static RankWaits decode(std::string_view bytes);
};

/// By rank: the host group's members, and then the job's other ranks. One that is stopped gives no answer.
struct Survey {
  std::vector<std::optional<RankWaits>> ranks;
  int members;
  std::function<int(int)> name;  // a member's number in its communicator, and another's in the job
  RankSet gone = 0;              // those that will not answer

  /// Whether the members have answered, and all that anyone waits for.
  [[nodiscard]] bool complete() const;

  /// Such as "rank 1 waits for rank 2 in barrier, collective 3".
  [[nodiscard]] std::string describe(int rank) const;

  /// For a Timeout in which `self` waited for `awaited`: follows their waits to a rank that itself waits for nobody,
  /// and adds the way there to the message. The last member on that way becomes the rank of the failure.
  void blame(Failure& timeout, int self, RankSet awaited) const;
};

/// A call that was refused on one rank alone is a common reason why the others wait. So the process keeps the last.
void note_refusal(const std::string& message);

/// Such as ", and 61 s ago its process had a call refused (all_reduce: ...)"; empty if there has been none.
std::string last_refusal();

}  // namespace peerheap::bootstrap
