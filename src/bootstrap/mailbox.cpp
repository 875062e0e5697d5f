#include "bootstrap/mailbox.hpp"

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
  const auto found = inboxes_.find(message.host_group);
  if (found == inboxes_.end()) return;
  Inbox& inbox = found->second;
  const Message::Kind kind = message.kind;
  switch (kind) {
    case Message::Kind::goodbye: inbox.left |= only(sender); break;
    case Message::Kind::failure: inbox.failures.emplace_back(sender, Failure::decode(message.body)); break;
    case Message::Kind::request: inbox.requests.emplace_back(sender, message.round); break;
    case Message::Kind::question: inbox.questions[sender] = message.round; break;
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

}  // namespace peerheap::bootstrap
