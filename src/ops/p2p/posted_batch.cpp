#include "ops/p2p/posted_batch.hpp"

#include "base/text.hpp"
#include "ops/p2p/messenger.hpp"

namespace peerheap::ops {

bool PostedBatch::passed() const { return captured() || (!has_pending() && posted->passed() && !has_pending()); }

bool PostedBatch::has_pending() const { return records->has_pending(messages); }

void PostedBatch::hold(const char* operation, StreamRef stream) {
  if (const std::shared_lock lock(link->mutex); link->messenger != nullptr)
    return link->messenger->wait(operation, *this, stream);
  posted->hold(operation, stream);
  if (os::poll_unless_interrupted([this] { return passed(); })) check_not_cancelled(operation);
}

void PostedBatch::wait_async(const char* operation) {
  if (!os::poll_unless_interrupted([this] { return posted->passed(); })) return;
  const std::shared_lock lock(link->mutex);
  if (link->messenger != nullptr) link->messenger->wait(operation, *this, std::nullopt);
}

void PostedBatch::nudge() const {
  const std::shared_lock lock(link->mutex);
  if (link->messenger != nullptr) link->messenger->nudge();
}

void PostedBatch::check_not_cancelled(const char* operation) const {
  for (std::size_t index = 0; index < messages; ++index) {
    if (result(index) == p2p::Outcome::cancelled) {
      throw InvalidArgument(
          text(operation, ": the receive was cancelled, since its communicator closed before the message came"), -1,
          operation);
    }
  }
}

}  // namespace peerheap::ops
