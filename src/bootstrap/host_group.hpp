#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/rank_map.hpp"
#include "bootstrap/status.hpp"
#include "bootstrap/transport.hpp"
#include "bootstrap/waits.hpp"

namespace peerheap::bootstrap {

/// What one rank puts into an exchange.
struct Part {
  std::string bytes{};
  std::shared_ptr<const os::Fd> fd{};
};

struct PeerStatus {
  RankSet left = 0;  // in good order
  RankSet dead = 0;
  std::optional<Failure> failure;  // the first, or the first that does not await its cause
  RankSet ended = 0;               // whose process is gone, whether they left or died
  RankSet vanished = 0;  // without a goodbye. They are the dead, or with `tolerate_exits` count as having left
};

/// The hosts of one communicator's ranks on one machine, as one of them sees the others. Ranks are numbered by their
/// local ranks (see rank_map.hpp), which are the communicator's numbers unless that spans machines.
/// `agree`, `split` and `shrink` are collective and go one at a time. The rest is thread-safe.
class HostGroup final : StatusSource {
 public:
  /// The host group of all of a job's ranks.
  HostGroup(std::shared_ptr<Transport> transport, int rank, int size, os::Duration timeout);
  HostGroup(const HostGroup&) = delete;
  HostGroup& operator=(const HostGroup&) = delete;
  ~HostGroup();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] os::Duration timeout() const { return timeout_; }
  void set_timeout(os::Duration timeout) { timeout_ = timeout; }

  /// As CommunicatorOptions has it.
  void tolerate_exits() { tolerates_exits_ = true; }

  [[nodiscard]] const RankMap& rank_map() const { return rank_map_; }

  /// Makes this host group one machine's part of a larger communicator. Call it before other threads use the host
  /// group.
  void belong_to(RankMap rank_map) {
    if (id() == world_group) names_in_job_ = rank_map.ranks_on(rank_map.machine());
    StatusEntry::unobserved([&] { rank_map_ = std::move(rank_map); });
  }

  /// Lets `peerheap status` see more than the hosts' waits. Take it back with null.
  void also_show(StatusSource* more) {
    StatusEntry::unobserved([&] { more_to_show_ = more; });
  }

  /// The number by which users know a rank of this host group. While `split` or `shrink` sets it up, that is the
  /// parent's.
  [[nodiscard]] int name(int local_rank) const {
    return (is_new_ ? parents_names_ : rank_map_.ranks_on(rank_map_.machine())).at(static_cast<unsigned>(local_rank));
  }
  [[nodiscard]] int name() const { return name(rank_); }
  void finish_setting_up() { is_new_ = false; }

  /// The same on all of its ranks, and on no other host group of theirs.
  [[nodiscard]] std::uint64_t id() const { return address_->id(); }

  /// Its ranks' numbers in the whole job.
  [[nodiscard]] const std::vector<int>& members() const { return members_; }

  /// Runs `step` on every rank, and gives each the parts that all returned.
  ///
  /// If a step throws, or the ranks name different operations, all throw the same error and the host group goes on.
  /// If a rank is late, lost or interrupted, the host group fails.
  std::vector<Part> agree(const char* operation, const std::function<Part()>& step);

  /// The same for a step that has nothing to tell.
  void together(const char* operation, const std::function<void()>& step);

  /// Gets this rank's part from `peer`'s `answer`, or throws what that threw. The host group fails as in `agree`.
  Part ask(const char* operation, int peer, std::uint8_t topic);

  /// Gives each rank that has asked what `step(asker, topic)` returns.
  void answer(const char* operation, const std::function<Part(int, std::uint8_t)>& step);

  /// The listener is called at once, and whenever there may be something new for `answer`, or for `peer_status` and the
  /// surveys. It must not wait or use the host group. An empty one takes it back.
  void on_request(std::function<void()> listener) { listen(&Inbox::on_request, std::move(listener)); }
  void on_peer_status(std::function<void()> listener) { listen(&Inbox::on_peer_status, std::move(listener)); }

  std::unique_ptr<HostGroup> split(std::optional<int> color, int key);

  /// A rank that is interrupted or dropped here leaves the host group, which fails on that rank alone. If one that is
  /// still there is dropped, the host group fails everywhere, which ends that rank's waits.
  std::unique_ptr<HostGroup> shrink(os::Duration timeout);

  /// The local ranks here of the members of a group that was made from this one.
  [[nodiscard]] RankSet ranks_of(const HostGroup& child) const;

  /// The two halves of a split's vote. `choose` gives the members in their new order, and none without a colour.
  static std::string ballot(std::optional<int> color, int key);
  static std::vector<int> choose(const std::vector<Part>& ballots, std::optional<int> color);

  [[nodiscard]] PeerStatus peer_status() const;

  /// Asks the job's other ranks on this machine what they are waiting for, since a chain of waits may pass through
  /// other communicators. Give `survey` the result, for up to `time_to_reply`.
  std::uint64_t begin_survey();
  [[nodiscard]] Survey survey(std::uint64_t question) const;
  static constexpr os::Duration time_to_reply{200};

  /// Gives surveys this rank's waits in this host group. `waits` must not use the mailbox. An empty one takes it back.
  void show_waits(std::function<std::vector<Wait>()> waits);

  /// Answers the surveys of others, for all of this rank's host groups.
  void reply();

  /// The wait of this rank's host that is going on.
  [[nodiscard]] std::optional<Wait> host_wait() const;

  /// Lets a collective of the hosts find out that a peer is in one of the kernels' instead. `is_idle` says whether this
  /// rank's kernels have done all that they ever will without a new call. It runs on the thread that waits.
  void detect_mixed_collectives(std::function<bool()> is_idle) { is_idle_ = std::move(is_idle); }

  /// Tells all ranks, this one too.
  void fail(const Failure& failure);

  /// For a wait elsewhere, which all ranks take part in: throws if the host group has failed, or a rank has died.
  void check(const char* operation);

  /// Runs such a wait. If it throws, the host group fails, and this throws whichever failure came first.
  void fail_on_error(const std::function<void()>& wait);

  /// Lets `fail_on_error` wait for the cause of a failure that awaits one. An empty one takes it back.
  void on_unnamed_loss(std::function<void()> await_cause) { await_cause_ = std::move(await_cause); }

  /// What to tell them if this rank's thread was interrupted halfway through a call.
  [[nodiscard]] Failure interruption(const char* operation) const;

  /// Says goodbye, as the destructor does.
  void leave() noexcept;

 private:
  /// Keeps a host group's inbox open. It must exist before any peer can write to that host group.
  class Address {
   public:
    Address(std::shared_ptr<Transport> transport, std::uint64_t id);
    Address(const Address&) = delete;
    Address& operator=(const Address&) = delete;
    ~Address() { transport_->mailbox().close(id_); }
    [[nodiscard]] std::uint64_t id() const { return id_; }

   private:
    std::shared_ptr<Transport> transport_;
    std::uint64_t id_;
  };

  struct Round {
    std::vector<Message> messages;  // by rank
    RankSet missing;
    PeerStatus peer_status;
  };

  HostGroup(const HostGroup& parent, std::unique_ptr<Address> address, const std::vector<int>& ranks);

  /// The host group of the ranks that `vote` gives, if any. A vote that throws fails that host group on the ranks that
  /// have it.
  std::unique_ptr<HostGroup> form_child(std::uint64_t round, const std::function<std::vector<int>()>& vote,
                                        std::optional<Failure::Kind> told_as = {});

  /// The vote of `shrink`.
  std::vector<int> count_survivors(std::uint64_t first_round, os::Duration timeout);

  /// Sends to `ranks` and collects their messages, until all have come, the deadline passes, `enough` says so or the
  /// thread is interrupted.
  Round exchange(const char* operation, const Message& mine, RankSet ranks, os::Duration timeout,
                 const std::function<bool(const Round&)>& enough);

  /// The outcome of a step, as a message.
  [[nodiscard]] Message perform(const char* operation, std::uint64_t round, const std::function<Part()>& step) const;
  [[nodiscard]] Part open(const char* operation, int peer, const Message& message) const;

  /// An exchange that fails the host group unless all of `ranks` take part.
  Round meet(const char* operation, const Message& mine, RankSet ranks);

  /// A wait that goes on says so every `interrupt_period`. One for NCCL does not know its ranks.
  void note_wait(const char* operation, RankSet ranks);
  void listen(std::function<void()> Inbox::* slot, std::function<void()> listener);
  [[nodiscard]] Survey await_survey();
  void look_for_mixed_collectives(const char* operation, RankSet missing);
  void show(RankStatus& status) override;
  void tell(int rank_in_job, const Message& message) noexcept;
  void tell_others(const Message& message) noexcept;
  [[nodiscard]] Failure why_incomplete(const Round& round, const char* operation) const;
  [[nodiscard]] PeerStatus read_peer_status(const Inbox& inbox) const;
  [[nodiscard]] std::vector<int> members_among(std::vector<int> ranks) const;
  [[nodiscard]] int member(int rank) const { return members_[static_cast<std::size_t>(rank)]; }

  std::shared_ptr<Transport> transport_;
  std::unique_ptr<Address> address_;
  std::vector<int> members_;  // their ranks in the whole job
  int rank_;
  RankMap rank_map_;
  std::vector<int> parents_names_;
  std::vector<int> names_in_job_;  // of all ranks that the transport reaches
  std::atomic<bool> is_new_ = false;
  std::atomic<os::Duration> timeout_;
  std::uint64_t rounds_ = 0;
  std::uint64_t shrinks_ = 0;
  std::atomic<std::uint64_t> requests_ = 0;
  std::atomic<bool> left_ = false;
  std::atomic<bool> tolerates_exits_ = false;

  std::atomic<const char*> waiting_in_ = "";
  std::atomic<RankSet> waiting_for_ = 0;
  std::atomic<os::Clock::time_point> waited_at_{};
  std::atomic<os::Clock::time_point> waiting_since_{};
  std::atomic<std::uint64_t> questions_ = 0;
  std::function<bool()> is_idle_;
  std::function<void()> await_cause_;
  StatusSource* more_to_show_ = nullptr;
  StatusEntry entry_{*this};
};

}  // namespace peerheap::bootstrap
