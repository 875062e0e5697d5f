#include "status.hpp"

#include <algorithm>
#include <iomanip>
#include <map>
#include <sstream>

#include "base/text.hpp"
#include "bootstrap/status.hpp"

namespace peerheap::tool {
namespace {

struct Answer {
  int pid;
  const bootstrap::RankStatus* status;
};

std::string process_name(int pid) { return pid != 0 ? text("process ", pid) : "a process in another PID namespace"; }

void print_rank(std::ostream& out, const Answer& answer) {
  const bootstrap::RankStatus& status = *answer.status;
  out << "  rank " << status.rank << ", " << process_name(answer.pid) << '\n';
  std::istringstream lines((status.doing.empty() ? "waits for nobody\n" : status.doing) + status.calls);
  for (std::string line; std::getline(lines, line);) out << "    " << line << '\n';
}

void print_group(std::ostream& out, std::uint64_t group, const std::map<int, Answer>& answers) {
  const int size = answers.begin()->second.status->size;
  out << "communicator " << text(std::setbase(16), (group >> 40) | (1U << 24)).substr(1) << ", of " << size
      << (size == 1 ? " rank\n" : " ranks\n");
  for (const auto& [rank, answer] : answers) print_rank(out, answer);
  bootstrap::RankSet silent = 0;
  for (int rank = 0; rank < std::min(size, rank_limit); ++rank)
    silent |= answers.contains(rank) ? 0 : bootstrap::only(rank);
  const std::string ranks = size > rank_limit ? text("the other ", size - std::ssize(answers), " ranks")
                                              : bootstrap::rank_list(silent, std::identity());
  if (std::ssize(answers) < size)
    out << "  no word of " << ranks << ": not started, stopped, gone, or on another machine\n";
}

}  // namespace

void print_status(std::ostream& out) {
  const auto processes = bootstrap::ask_for_status(std::chrono::seconds(2));
  std::map<std::uint64_t, std::map<int, Answer>> groups;
  for (const auto& process : processes) {
    for (const auto& status : process.ranks) groups[status.group][status.rank] = {process.pid, &status};
  }
  if (groups.empty() && std::ranges::all_of(processes, &bootstrap::ProcessStatus::answered))
    out << "This user has no open communicator on this machine.\n";
  for (const auto& [group, answers] : groups) print_group(out, group, answers);
  for (const auto& process : processes) {
    if (!process.answered) out << process_name(process.pid) << " does not answer, and may be stopped\n";
  }
}

}  // namespace peerheap::tool
