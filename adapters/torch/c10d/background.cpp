#include "background.hpp"

#include <pthread.h>

#include <condition_variable>
#include <map>
#include <set>

namespace peerheap_torch {
namespace {

/// These outlive the static objects, as the threads that use them do.
template <class T>
T& immortal() {
  static auto* const object = new T;
  return *object;
}

thread_local bool on_watcher = false;

struct Watcher {
  void serve() {
    pthread_setname_np(pthread_self(), "peerheap-work");
    on_watcher = true;
    std::vector<std::function<bool()>> polls;
    auto last_news = Clock::now();
    for (Clock::duration pause{};;) {
      {
        std::unique_lock lock(mutex);
        const auto has_news = [this] { return !added.empty(); };
        polls.empty() ? changed.wait(lock, has_news) : (void)changed.wait_for(lock, pause, has_news);
        if (has_news()) last_news = Clock::now();
        std::ranges::move(std::exchange(added, {}), std::back_inserter(polls));
      }
      const auto start = Clock::now();
      run_or_park([&] { std::erase_if(polls, [](const auto& poll) { return poll(); }); });
      const auto end = Clock::now();
      // It takes at most a fifth of a core, however much there is to poll and however often more is added.
      if (!polls.empty()) std::this_thread::sleep_for(std::min<Clock::duration>(4 * (end - start), Timeout(50)));
      pause = std::clamp<Clock::duration>((end - last_news) / 8, std::chrono::microseconds(100), Timeout(20));
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::function<bool()>> added;
  std::atomic<bool> started = false;
  std::atomic<int> callbacks = 0;
};

struct Failures {
  std::mutex mutex;
  std::map<std::pair<std::uint64_t, std::string>, bool> entries;  // whether it is heard, by transport and message
  std::set<std::uint64_t> forgiven;
  std::set<std::uint64_t> lost_a_peer;
  bool heard_of_a_loss = false;  // which fails every group that had the rank
};

}  // namespace

void watch(std::function<bool()> poll) {
  auto& watcher = immortal<Watcher>();
  const std::scoped_lock lock(watcher.mutex);
  watcher.added.push_back(std::move(poll));
  if (!watcher.started && !python_is_exiting()) {
    std::thread([&watcher] { watcher.serve(); }).detach();
    watcher.started = true;
  }
  watcher.changed.notify_one();
}

void run_callbacks(std::function<void()> work) {
  if (!on_watcher) return work();
  auto& count = immortal<Watcher>().callbacks;
  ++count;
  std::thread([&count, work = std::move(work)]() mutable {
    run_or_park([&] { std::exchange(work, nullptr)(); });
    --count;
  }).detach();
}

void flush_watcher() {
  auto& watcher = immortal<Watcher>();
  if (!watcher.started || python_is_exiting()) return;
  const auto reached = std::make_shared<std::atomic<bool>>(false);
  watch([reached] { return *reached = true; });  // it is polled last
  poll_until([&] { return *reached && watcher.callbacks == 0; });
}

void note_failure(const Transport& transport, const std::exception_ptr& failure, Heard heard) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const Error*>(&error);
    const std::string message = error.what();
    auto& failures = immortal<Failures>();
    const std::scoped_lock lock(failures.mutex);
    if (ours != nullptr && ours->status == PEERHEAP_PEER_LOST) {
      failures.lost_a_peer.insert(transport.id);
      failures.heard_of_a_loss |= heard == Heard::now;
    }
    const auto key = std::pair(transport.id, message);
    // A refusal on the caller's thread is the only one of its kind, and need not be remembered.
    if (ours != nullptr && ours->status == PEERHEAP_INVALID_ARGUMENT && heard == Heard::now) {
      failures.entries.erase(key);
      return;
    }
    failures.entries[key] |= heard == Heard::now;
  }
}

void forgive(const Transport& transport) {
  auto& failures = immortal<Failures>();
  const std::scoped_lock lock(failures.mutex);
  failures.forgiven.insert(transport.id);
}

std::vector<std::string> unheard_failures() {
  auto& failures = immortal<Failures>();
  const std::scoped_lock lock(failures.mutex);
  std::vector<std::string> messages;
  for (const auto& [key, heard] : failures.entries) {
    const bool is_known_loss = failures.heard_of_a_loss && failures.lost_a_peer.contains(key.first);
    if (!heard && !is_known_loss && !failures.forgiven.contains(key.first)) messages.push_back(key.second);
  }
  return messages;
}

}  // namespace peerheap_torch
