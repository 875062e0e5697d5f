#include "bootstrap/mailbox.hpp"
#include <utility>

namespace peerheap::bootstrap {

void Mailbox::open(std::uint64_t host_group) {
  const std::scoped_lock lock(mutex_);
  inboxes_[host_group].disconnected = disconnected_;
}

void Mailbox::close(std::uint64_t host_group) {
  const std::scoped_lock lock(mutex_);
  inboxes_.erase(host_group);
}

void Mailbox::deliver(int sender, Message message) {
  const std::scoped_lock lock(mutex_);
  if (message.kind == Message::Kind::question) {
    questions_[{sender, message.host_group}] = message.round;
    for (const auto& [host_group, inbox] : inboxes_) {
      if (inbox.on_peer_status) inbox.on_peer_status();
    }
    return;
  }
  const auto found = inboxes_.find(message.host_group);
  if (found == inboxes_.end()) return;
  Inbox& inbox = found->second;
  const Message::Kind kind = message.kind;
  switch (kind) {
    case Message::Kind::goodbye: inbox.left |= only(sender); break;
    case Message::Kind::failure: inbox.failures.emplace_back(sender, Failure::decode(message.body)); break;
    case Message::Kind::request: inbox.requests.emplace_back(sender, message.round); break;
    case Message::Kind::answer: inbox.answers[sender] = std::move(message); break;
    default: {
      const std::pair key(message.round, sender);
      inbox.data.emplace(key, std::move(message));
    }
  }
  const auto& listener = kind == Message::Kind::request ? inbox.on_request : inbox.on_peer_status;
  if (listener && kind != Message::Kind::data) listener();
  changed_.notify_all();
}

void Mailbox::disconnect(int sender) {
  const std::scoped_lock lock(mutex_);
  disconnected_ |= only(sender);
  for (auto& [host_group, inbox] : inboxes_) {
    inbox.disconnected = disconnected_;
    if (inbox.on_peer_status) inbox.on_peer_status();
  }
  changed_.notify_all();
}

Questions Mailbox::take_questions() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(questions_, {});
}

std::vector<Wait> Mailbox::waits(int asker, std::uint64_t host_group) {
  const std::scoped_lock lock(mutex_);
  std::vector<Wait> all;
  for (const auto& [id, inbox] : inboxes_) {
    if (!inbox.waits) continue;
    std::vector<Wait> some = inbox.waits();
    if (id == host_group && contains(inbox.members, asker) && !some.empty()) return some;
    for (Wait& wait : some) all.emplace_back(std::move(wait)).elsewhere = true;
  }
  return all;
}

}  // namespace peerheap::bootstrap
