#include "runtime/exit.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <utility>

#include "base/os/process.hpp"

namespace peerheap::runtime {
namespace {

struct Ending {
  std::recursive_mutex mutex;  // an error handler may call `exit`
  std::set<OpenRank*> ranks;
  std::array<std::string, 2> unheard;  // the first failure of another kind, and the first death
  std::array<bool, 2> registered{};
  std::atomic<bool> finishes = true;
  std::atomic<bool> death_thrown = false;
  std::atomic<os::Clock::time_point> not_before;
};

void end_process(int status, void* /*nothing*/) {
  auto& ending = os::per_process<Ending>();
  std::unique_lock lock(ending.mutex);
  if (status == 0 && ending.finishes) {
    for (OpenRank* rank : ending.ranks) rank->finish();
  }
  abandon_open_ranks();
  const std::string failure = ending.unheard[ending.unheard[0].empty() && !ending.death_thrown ? 1 : 0];
  lock.unlock();
  if (status != 0 || failure.empty()) return;
  (void)std::fputs(("peerheap: the exit status is 1, since no call raised this failure: " + failure + '\n').c_str(),
                   stderr);
  std::exit(1);  // NOLINT(concurrency-mt-unsafe): glibc goes on with the other handlers, and takes the later status
}

}  // namespace

void close_at_exit(OpenRank& rank, bool on_gpu) {
  auto& ending = os::per_process<Ending>();
  const std::scoped_lock lock(ending.mutex);
  // Handlers run from the last to the first. CUDA adds its own when it starts, and those must come after ours.
  if (!std::exchange(ending.registered.at(on_gpu ? 1 : 0), true)) ::on_exit(&end_process, nullptr);
  ending.ranks.insert(&rank);
}

void forget_at_exit(OpenRank& rank) {
  auto& ending = os::per_process<Ending>();
  const std::scoped_lock lock(ending.mutex);
  ending.ranks.erase(&rank);
}

bool any_request_on(std::span<const std::byte> memory) {
  auto& ending = os::per_process<Ending>();
  const std::scoped_lock lock(ending.mutex);
  return std::ranges::any_of(ending.ranks, [&](OpenRank* rank) { return rank->has_request_on(memory); });
}

void skip_finishing_at_exit() { os::per_process<Ending>().finishes = false; }

void abandon_open_ranks() {
  auto& ending = os::per_process<Ending>();
  const std::scoped_lock lock(ending.mutex);
  for (OpenRank* rank : std::exchange(ending.ranks, {})) rank->abandon();
  std::this_thread::sleep_until(ending.not_before.load());
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory
void fail_at_exit(const bootstrap::Failure& failure, bool is_death) noexcept {
  auto& ending = os::per_process<Ending>();
  const std::scoped_lock lock(ending.mutex);
  if (std::string& first = ending.unheard.at(is_death ? 1 : 0); first.empty()) first = failure.message;
}

void note_thrown_death() { os::per_process<Ending>().death_thrown = true; }
bool has_thrown_a_death() { return os::per_process<Ending>().death_thrown; }
void delay_exit(os::Clock::time_point until) { os::per_process<Ending>().not_before = until; }

}  // namespace peerheap::runtime
