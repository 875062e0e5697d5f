#include "bootstrap/host_group.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/text.hpp"

namespace peerheap::bootstrap {

namespace {

constexpr os::Duration time_to_read{50};
constexpr os::Duration time_to_suspect{2000};

std::vector<int> numbers_below(int end) {
  std::vector<int> numbers(static_cast<std::size_t>(end));
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

HostGroup::Address::Address(std::shared_ptr<Transport> transport, std::uint64_t id)
    : transport_(std::move(transport)), id_(id) {
  transport_->mailbox().open(id_);
}

HostGroup::HostGroup(std::shared_ptr<Transport> transport, int rank, int size, os::Duration timeout)
    : transport_(std::move(transport)),
      address_(std::make_unique<Address>(transport_, world_group)),
      members_(numbers_below(size)),
      rank_(rank),
      rank_map_(RankMap::of_one_machine(size, rank)),
      names_in_job_(members_),
      timeout_(timeout) {}

HostGroup::HostGroup(const HostGroup& parent, std::unique_ptr<Address> address, const std::vector<int>& ranks)
    : transport_(parent.transport_),
      address_(std::move(address)),
      members_(parent.members_among(ranks)),
      rank_(static_cast<int>(std::ranges::find(ranks, parent.rank_) - ranks.begin())),
      rank_map_(RankMap::of_one_machine(static_cast<int>(ranks.size()), rank_)),
      parents_names_(ranks),
      names_in_job_(parent.names_in_job_),
      is_new_(true),
      timeout_(parent.timeout()) {
  for (int& rank : parents_names_) rank = parent.name(rank);
}

std::vector<int> HostGroup::members_among(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = member(rank);
  return ranks;
}

HostGroup::~HostGroup() { leave(); }

HostGroup::Round HostGroup::exchange(const char* operation, const Message& mine, RankSet ranks, os::Duration timeout,
                                     const std::function<bool(const Round&)>& enough) {
  const auto deadline = os::Clock::now() + timeout;
  Round round{std::vector<Message>(members_.size()), ranks & ~only(rank_), {}};
  round.messages[static_cast<std::size_t>(rank_)] = mine;
  for (int peer = 0; peer < size(); ++peer) {
    if (contains(round.missing, peer)) transport_->send(member(peer), mine, deadline);
  }
  const auto collect = [&](Inbox& inbox) {
    for (int peer = 0; peer < size(); ++peer) {
      if (auto entry = inbox.data.extract({mine.round, member(peer)}); entry && contains(round.missing, peer)) {
        round.messages[static_cast<std::size_t>(peer)] = std::move(entry.mapped());
        round.missing &= ~only(peer);
      }
    }
    round.peer_status = read_peer_status(inbox);
    return round.missing == 0 || enough(round);
  };
  const auto wait = [&](os::Clock::time_point until) {
    return transport_->mailbox().wait(address_->id(), until, collect);
  };
  auto suspect_at = os::Clock::now() + time_to_suspect;
  for (auto now = os::Clock::now(); now < deadline; now = os::Clock::now()) {
    if (wait(std::min(deadline, now + os::interrupt_period)) || os::interrupted()) {
      waited_at_ = os::Clock::time_point();
      return round;
    }
    note_wait(operation, round.missing);
    if (mine.kind == Message::Kind::data && mine.round == rounds_ && now >= suspect_at) {
      look_for_mixed_collectives(operation, round.missing);
      suspect_at = os::Clock::now() + time_to_suspect;
    }
  }
  // If it was this process that stood still, the messages are in its sockets and need a moment to be read.
  wait(os::Clock::now() + time_to_read);
  return round;
}

Message HostGroup::perform(const char* operation, std::uint64_t round, const std::function<Part()>& step) const {
  Message mine{.host_group = address_->id(), .round = round};
  try {
    Part part = step();
    mine.body = pack(std::string_view(operation), true, part.bytes);
    mine.fd = std::move(part.fd);
  } catch (const std::exception&) {
    Failure failure = Failure::current();
    failure.message = text(operation, " failed on rank ", name(), ": ", failure.message);
    failure.rank = name();
    failure.operation = operation;
    mine.body = pack(std::string_view(operation), false, failure.encode());
  }
  return mine;
}

Part HostGroup::open(const char* operation, int peer, const Message& message) const {
  Reader in(message.body);
  if (const auto theirs = in.get<std::string>(); theirs != operation) {
    throw Mismatch(text("rank ", name(), " called ", operation, ", and rank ", name(peer), " called ", theirs),
                   name(peer), operation);
  }
  if (!in.get<bool>()) Failure::decode(in.get<std::string>()).raise();
  return {in.get<std::string>(), message.fd};
}

HostGroup::Round HostGroup::meet(const char* operation, const Message& mine, RankSet ranks) {
  Round round = exchange(operation, mine, ranks, timeout(), [](const Round& so_far) {
    return so_far.peer_status.failure || so_far.peer_status.dead != 0 ||
           (so_far.peer_status.left & so_far.missing) != 0;
  });
  if (round.missing != 0) {
    Failure failure = why_incomplete(round, operation);
    if (failure.kind == Failure::Kind::timeout && !round.peer_status.failure && is_idle_) {
      note_wait(operation, round.missing);
      await_survey().blame(failure, rank_, round.missing);
    }
    fail(failure);
    failure.raise();
  }
  return round;
}

std::vector<Part> HostGroup::agree(const char* operation, const std::function<Part()>& step) {
  const Round round = meet(operation, perform(operation, ++rounds_, step), first_ranks(size()));
  std::vector<Part> parts;
  parts.reserve(round.messages.size());
  for (const Message& message : round.messages)
    parts.push_back(open(operation, static_cast<int>(parts.size()), message));
  return parts;
}

Part HostGroup::ask(const char* operation, int peer, std::uint8_t topic) {
  // Numbered apart from the rounds of collectives, which may be under way on another thread.
  const std::uint64_t round = (std::uint64_t{1} << 62) | (++requests_ << 8) | topic;
  const Message request{.kind = Message::Kind::request, .host_group = address_->id(), .round = round};
  return open(operation, peer, meet(operation, request, only(peer)).messages[static_cast<std::size_t>(peer)]);
}

void HostGroup::answer(const char* operation, const std::function<Part(int, std::uint8_t)>& step) {
  for (const auto& [sender, round] :
       transport_->mailbox().with(id(), [](Inbox& inbox) { return std::exchange(inbox.requests, {}); })) {
    const auto asker = static_cast<int>(std::ranges::find(members_, sender) - members_.begin());
    if (asker == size()) continue;  // dropped by shrink
    // The thread serves all communicators, and a peer that takes nothing for this long is stopped.
    const auto deadline = os::Clock::now() + std::min<os::Duration>(timeout(), std::chrono::seconds(5));
    const auto topic = static_cast<std::uint8_t>(round);
    transport_->send(sender, perform(operation, round, [&] { return step(asker, topic); }), deadline);
  }
}

void HostGroup::listen(std::function<void()> Inbox::* slot, std::function<void()> listener) {
  transport_->mailbox().with(id(), [&](Inbox& inbox) {
    inbox.*slot = std::move(listener);
    if (inbox.*slot) (inbox.*slot)();
  });
}

void HostGroup::together(const char* operation, const std::function<void()>& step) {
  agree(operation, [&] {
    step();
    return Part{};
  });
}

Failure HostGroup::interruption(const char* operation) const {
  return {Failure::Kind::peer_lost, text("rank ", name(), " was interrupted in ", operation), name(), operation};
}

Failure HostGroup::why_incomplete(const Round& round, const char* operation) const {
  if (round.peer_status.failure) return *round.peer_status.failure;
  if (os::interrupted()) return interruption(operation);
  const RankSet gone = round.peer_status.dead != 0 ? round.peer_status.dead : round.peer_status.left & round.missing;
  const int peer = name(std::countr_zero(gone != 0 ? gone : round.missing));
  if (gone != 0) {
    return {Failure::Kind::peer_lost,
            text("rank ", peer, contains(round.peer_status.vanished, std::countr_zero(gone)) ? " died" : " left",
                 " while rank ", name(), " was in ", operation),
            peer, operation};
  }
  return {Failure::Kind::timeout,
          text("rank ", name(), " timed out after ", seconds(timeout()), " waiting for rank ", peer, " in ", operation),
          peer, operation};
}

std::unique_ptr<HostGroup> HostGroup::form_child(std::uint64_t round, const std::function<std::vector<int>()>& vote,
                                                 std::optional<Failure::Kind> told_as) {
  const std::uint64_t id = fingerprint(pack(address_->id(), round));
  auto address = std::make_unique<Address>(transport_, id);
  try {
    const std::vector<int> ranks = vote();
    return ranks.empty() ? nullptr : std::unique_ptr<HostGroup>(new HostGroup(*this, std::move(address), ranks));
  } catch (const std::exception&) {
    // Others may have completed the vote. They would wait for this rank in the child, and hear only its news.
    Failure failure = Failure::current();
    failure.kind = told_as.value_or(failure.kind);
    tell_others({.kind = Message::Kind::failure, .host_group = id, .body = failure.encode()});
    throw;
  }
}

std::string HostGroup::ballot(std::optional<int> color, int key) {
  return pack(color.has_value(), color.value_or(0), key);
}

std::vector<int> HostGroup::choose(const std::vector<Part>& ballots, std::optional<int> color) {
  std::vector<int> ranks;
  std::vector<int> keys;
  for (const Part& part : ballots) {
    Reader in(part.bytes);
    const bool is_member = in.get<bool>();
    if (in.get<int>() == color && is_member) ranks.push_back(static_cast<int>(keys.size()));
    keys.push_back(in.get<int>());
  }
  std::ranges::stable_sort(ranks, {}, [&](int peer) { return keys[static_cast<std::size_t>(peer)]; });
  return ranks;
}

std::unique_ptr<HostGroup> HostGroup::split(std::optional<int> color, int key) {
  // One address serves all colours, which have no rank in common.
  return form_child(rounds_ + 1, [&] {
    // What a rank told the child before its address was open here is lost, but that rank failed this host group first.
    if (const auto failure = peer_status().failure) failure->raise();
    return choose(agree("split", [&] { return Part{ballot(color, key)}; }), color);
  });
}

PeerStatus HostGroup::read_peer_status(const Inbox& inbox) const {
  PeerStatus peer_status;
  // A rank that shrink has dropped may not know it, and still write to the new host group.
  for (const auto& [sender, failure] : inbox.failures) {
    const bool says_more = !peer_status.failure || (peer_status.failure->awaits_cause && !failure.awaits_cause);
    if (says_more && std::ranges::count(members_, sender) != 0) peer_status.failure = failure;
  }
  for (int peer = 0; peer < size(); ++peer) {
    if (contains(inbox.disconnected, member(peer))) peer_status.ended |= only(peer);
    if (contains(inbox.left, member(peer))) {
      peer_status.left |= only(peer);
    } else if (contains(inbox.disconnected, member(peer))) {
      peer_status.vanished |= only(peer);
      (tolerates_exits_ ? peer_status.left : peer_status.dead) |= only(peer);
    }
  }
  return peer_status;
}

PeerStatus HostGroup::peer_status() const {
  return transport_->mailbox().with(id(), [this](const Inbox& inbox) { return read_peer_status(inbox); });
}

void HostGroup::tell(int rank_in_job, const Message& message) noexcept {
  try {
    transport_->send(rank_in_job, message, os::Clock::now());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that peer's own deadline is what remains
  }
}

void HostGroup::tell_others(const Message& message) noexcept {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) tell(member(peer), message);
  }
}

void HostGroup::fail(const Failure& failure) {
  const Message message{.kind = Message::Kind::failure, .host_group = address_->id(), .body = failure.encode()};
  tell_others(message);
  transport_->mailbox().deliver(member(rank_), message);
}

void HostGroup::show(RankStatus& status) {
  const std::string ranks(reinterpret_cast<const char*>(members_.data()), members_.size() * sizeof(int));
  status = {fingerprint(pack(transport_->job(), address_->id(), ranks)), rank_map_.rank(), rank_map_.size()};
  const auto failure = peer_status().failure;
  if (failure) status.add("has failed: " + failure->message);
  if (const auto wait = host_wait()) {
    const std::string whom =
        wait->peers != 0 ? rank_list(wait->peers, [this](int local_rank) { return name(local_rank); }) : "NCCL";
    status.add(text("waits for ", whom, " in ", wait->where));
  }
  if (more_to_show_ != nullptr) more_to_show_->show(status);
}

void HostGroup::check(const char* operation) {
  note_wait(operation, 0);
  if (const PeerStatus now = peer_status(); now.failure || now.dead != 0)
    why_incomplete({{}, 0, now}, operation).raise();
}

void HostGroup::fail_on_error(const std::function<void()>& wait) {
  try {
    wait();
  } catch (const Error& error) {
    Failure failure = Failure::of(error);
    failure.awaits_cause = await_cause_ && failure.kind == Failure::Kind::peer_lost && failure.rank < 0;
    if (!peer_status().failure) fail(failure);
    if (await_cause_ && peer_status().failure.value_or(failure).awaits_cause) await_cause_();
    peer_status().failure.value_or(failure).raise();
  }
}

void HostGroup::leave() noexcept {
  if (!left_.exchange(true)) tell_others({.kind = Message::Kind::goodbye, .host_group = address_->id()});
}

}  // namespace peerheap::bootstrap
