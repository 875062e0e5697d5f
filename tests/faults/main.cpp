// fault-test MEMORY FIRST_SEED COUNT: runs that many trials, each in processes of its own. A seed repeats the program
// and the fault, though not their timing. Do not run it under MPS, where killing one client can break the others.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <map>
#include <vector>

#include "base/os/fd.hpp"
#include "base/os/wait.hpp"
#include "base/text.hpp"
#include "environment.hpp"
#include "faults/trial.hpp"

namespace peerheap::test {
namespace {

void complain(const Trial& trial, int rank, const std::string& what) {
  std::cout << text("seed ", trial.seed, ", ", trial.name(), " of rank ", trial.victim, " among ", trial.ranks,
                    ": rank ", rank, ": ", what, '\n')
            << std::flush;
}

pid_t start_rank(const Trial& trial, int rank, Notes& notes) {
  const Environment job{{"PEERHEAP_JOB", text("faults ", os::process_token(), ' ', trial.seed)},
                        {"PEERHEAP_SIZE", text(trial.ranks)},
                        {"PEERHEAP_RANK", text(rank)}};
  const pid_t child = ::fork();
  if (child < 0) os::throw_system_error("cannot start a rank");
  if (child > 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    trial.run_rank(rank, notes);
  } catch (const std::exception& error) {
    complain(trial, rank, error.what());
    ::_exit(1);
  }
  std::exit(0);  // NOLINT(concurrency-mt-unsafe): as a user's program would
}

/// Whether the rank ends as it should, and in time.
bool ends_well(const Trial& trial, int rank, pid_t process, Clock::time_point limit) {
  int status = 0;
  const auto wait_limit = std::chrono::duration_cast<os::Duration>(limit - Clock::now());
  if (!os::poll_for(wait_limit, [&] { return ::waitpid(process, &status, WNOHANG) == process; })) {
    complain(trial, rank, "it hangs");
    ::kill(process, SIGKILL);
    ::waitpid(process, &status, 0);
    return false;
  }
  if (!WIFSIGNALED(status)) {
    if (status != 0) complain(trial, rank, text("it exited with status ", WEXITSTATUS(status)));
    return status == 0;
  }
  if (trial.fault == Fault::death && rank == trial.victim && WTERMSIG(status) == SIGKILL) return true;
  complain(trial, rank, text("it ended with signal ", WTERMSIG(status)));
  return false;
}

bool passes(const Trial& trial, Notes& notes) {
  notes.struck = Clock::time_point();
  notes.scribbled = false;
  std::map<int, pid_t> processes;
  for (int rank = 0; rank < trial.ranks; ++rank) processes[rank] = start_rank(trial, rank, notes);
  const auto limit = Clock::now() + std::chrono::minutes(2);
  bool passed = true;
  for (const auto& [rank, process] : processes)
    passed = (rank == trial.victim || ends_well(trial, rank, process, limit)) && passed;
  ::kill(processes[trial.victim], SIGCONT);  // if the survivors have failed to
  return ends_well(trial, trial.victim, processes[trial.victim], limit) && passed;
}

int run(const std::vector<std::string>& words) {
  constexpr std::array memories{Memory::host, Memory::cuda, Memory::pinned};
  const auto* memory =
      std::ranges::find_if(memories, [&](Memory it) { return words.size() == 3 && words[0] == to_string(it); });
  if (memory == memories.end()) throw std::invalid_argument("usage: fault-test host|cuda|pinned FIRST_SEED COUNT");
  void* page = ::mmap(nullptr, sizeof(Notes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) os::throw_system_error("cannot share a page");
  Notes& notes = *new (page) Notes;

  std::map<std::string, int> passed;
  int failed = 0;
  for (std::uint64_t seed = std::stoull(words[1]), end = seed + std::stoull(words[2]); seed < end; ++seed) {
    const Trial trial(seed, *memory);
    ++(passes(trial, notes) ? passed[trial.name()] : failed);
    if (seed % 10 == 9 && *memory != Memory::host)
      std::cout << failed << " failed up to seed " << seed << '\n' << std::flush;
  }
  for (const auto& [name, count] : passed) std::cout << count << " passed with " << name << '\n';
  std::cout << failed << " failed\nthe slowest report of a death took " << seconds(notes.slowest_report.load()) << '\n';
  return failed == 0 && !passed.empty() ? 0 : 1;
}

}  // namespace
}  // namespace peerheap::test

int main(int argc, char** argv) {
  try {
    return peerheap::test::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
