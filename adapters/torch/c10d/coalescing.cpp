// Sends and receives, and the calls that a thread makes between `startCoalescing` and `endCoalescing`. Its collectives
// start at once. Its messages are collected, and posted as one request.
#include "backend.hpp"

namespace peerheap_torch {

/// What has been collected. It also stands in for each message's own Work, and later for the whole.
class Backend::Coalescing final : public c10d::Work {
 public:
  bool isCompleted() override { return posted().isCompleted(); }
  bool wait(Timeout timeout) override { return posted().wait(timeout); }
  void synchronize() override { posted().synchronize(); }
  Tensors result() override { return posted().result(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return posted().getFuture(); }

  std::vector<Message> messages;
  CoalescedWork::Parts parts;
  WorkPtr whole;

  /// An exception between the two calls leaves nobody to make the second. The thread's later sends must not vanish.
  std::atomic<bool> abandoned = false;

 private:
  c10d::Work& posted() {
    if (whole) return *whole;
    abandoned = true;
    refuse("wait", "the batch has not been posted, and is now dropped");
  }
};

c10::intrusive_ptr<Backend::Coalescing> Backend::coalescing() const {
  const std::scoped_lock lock(mutex_);
  const auto found = coalescing_.find(std::this_thread::get_id());
  if (found == coalescing_.end() || static_cast<Coalescing&>(*found->second).abandoned) return nullptr;
  return c10::intrusive_ptr<Coalescing>::reclaim_copy(static_cast<Coalescing*>(found->second.get()));
}

void Backend::collect(const c10::intrusive_ptr<Work>& work) const {
  if (!work) return;
  if (const auto batch = coalescing()) batch->parts.push_back(work);
}

void Backend::startCoalescing() {
  WorkPtr batch = c10::make_intrusive<Coalescing>();
  const std::scoped_lock lock(mutex_);
  coalescing_[std::this_thread::get_id()].swap(batch);
}

Backend::WorkPtr Backend::endCoalescing() {
  const auto batch = coalescing();
  std::unique_lock lock(mutex_);
  const auto entry = coalescing_.extract(std::this_thread::get_id());
  lock.unlock();
  if (!batch) refuse("end_coalescing", "this thread has no batch, or one of its calls was refused");

  const std::vector<Message> messages = std::exchange(batch->messages, {});
  CoalescedWork::Parts parts = std::exchange(batch->parts, {});
  Call call{c10d::OpType::COALESCED, "peerheap:coalesced", {}, {}, true, sequence_};
  if (!messages.empty()) {
    for (const Message& message : messages) call.outputs.push_back(message.x);
    parts.push_back(post_messages(*runner_for(call), call, messages));
  }
  if (parts.size() == 1) return batch->whole = parts.front();
  call.outputs.clear();
  for (const auto& part : parts)
    call.outputs.insert(call.outputs.end(), part->outputs().begin(), part->outputs().end());
  const auto all = runners();
  if (all.empty()) return batch->whole = nullptr;
  return batch->whole = c10::make_intrusive<CoalescedWork>(all.front()->transport, call, std::move(parts));
}

Backend::WorkPtr Backend::add_message(c10d::OpType type, const char* title, const Tensors& tensors, int peer, int tag) {
  const bool sends = type == c10d::OpType::SEND;
  const Call call{type, title, {}, tensors, true, sequence_};
  const auto batch = coalescing();
  if (batch) batch->abandoned = true;  // if it is refused
  const Message message{sends, only(call.operation(), tensors), peer, tag};
  if (tag < 0) refuse(call.operation(), "the tag is ", tag, ", and cannot be negative");
  if (type != c10d::OpType::RECVANYSOURCE && (peer < 0 || peer >= size_))
    refuse(call.operation(), "the peer ", peer, " is out of range for ", size_, " ranks");
  if (!batch) return post_messages(*runner_for(call), call, {&message, 1});
  batch->messages.push_back(message);
  batch->abandoned = false;
  return batch;
}

Backend::WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return add_message(c10d::OpType::SEND, "peerheap:send", tensors, peer, tag);
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return add_message(c10d::OpType::RECV, "peerheap:recv", tensors, peer, tag);
}

Backend::WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return add_message(c10d::OpType::RECVANYSOURCE, "peerheap:recvAnySource", tensors, PEERHEAP_ANY_SOURCE, tag);
}

}  // namespace peerheap_torch
