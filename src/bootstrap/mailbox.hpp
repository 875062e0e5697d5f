#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "base/os/wait.hpp"
#include "bootstrap/failure.hpp"
#include "bootstrap/message.hpp"
#include "bootstrap/waits.hpp"

namespace peerheap::bootstrap {

/// What has come in for one host group. Senders are numbered as in the whole job.
struct Inbox {
  std::map<std::pair<std::uint64_t, int>, Message> data;  // by round and sender
  std::vector<std::pair<int, Failure>> failures;          // with their senders, as they came
  std::deque<std::pair<int, std::uint64_t>> requests;     // senders and rounds
  std::map<int, Message> answers;                         // each sender's latest
  RankSet left = 0;
  RankSet disconnected = 0;

  // Called under the mailbox's lock: for a request, and for anything else but data.
  std::function<void()> on_request;
  std::function<void()> on_peer_status;

  std::function<std::vector<Wait>()> waits;  // this rank's in the host group; also called under that lock
  RankSet members = 0;                       // set with `waits`: the host groups of one split have the same id
};

/// Each sender's latest round, by the sender and the host group for which it asks.
using Questions = std::map<std::pair<int, std::uint64_t>, std::uint64_t>;

/// What one rank has received, for all its host groups. Messages for a host group that is not open are dropped,
/// except questions, which any host group may answer. Thread-safe.
class Mailbox {
 public:
  Mailbox() { open(world_group); }

  void open(std::uint64_t host_group);
  void close(std::uint64_t host_group);

  /// Throws Error if the message is malformed.
  void deliver(int sender, Message message);
  void disconnect(int sender);

  Questions take_questions();

  /// This rank's waits in the asker's host group, or if it has none there, in all the others.
  std::vector<Wait> waits(int asker, std::uint64_t host_group);

  /// Calls `use` with the host group's inbox, under the lock.
  template <class Use>
  auto with(std::uint64_t host_group, Use use) {
    const std::scoped_lock lock(mutex_);
    return use(inboxes_.at(host_group));
  }

  /// Calls `look` with the host group's inbox, under the lock, until it returns true or the deadline passes.
  template <class Look>
  bool wait(std::uint64_t host_group, os::Clock::time_point deadline, Look look) {
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [&] { return look(inboxes_.at(host_group)); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, Inbox> inboxes_;
  Questions questions_;
  RankSet disconnected_ = 0;
};

}  // namespace peerheap::bootstrap
