#include "ops/p2p/messenger.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/p2p/launch_plan.hpp"

namespace peerheap::ops {
namespace {

using p2p::Descriptor;
using p2p::Role;
using p2p::SizeClass;

/// A request's post runs in its stream. One that would copy for longer leaves that to a poller.
constexpr double longest_post_us = 60;

/// Then streams are likely to share one, and a relaunch could not start beside a collective that waits for a peer.
bool has_few_work_queues(const runtime::Topology& topology) {
  return topology.gpu && exec::chosen_work_queues().value_or(topology.gpu->under_mps ? 2 : 8) < 8;
}

/// One that no message has, so that a graph's poller follows its post.
std::uint64_t key_of(const Records& records) {
  return (std::uint64_t{1} << 62) | reinterpret_cast<std::uintptr_t>(records.ops);
}

}  // namespace

exec::Placement async_placement_for(std::span<const Descriptor> messages) {
  return std::ranges::all_of(messages, &Descriptor::sends) ? exec::Placement::async_sending
                                                           : exec::Placement::async_receiving;
}

Messenger::Messenger(bootstrap::HostGroup& host_group, const runtime::Topology& topology, memory::Backend& backend,
                     exec::Executor& executor, const kernel::Handle& comm, std::uint32_t control_blocks)
    : host_group_(host_group),
      topology_(topology),
      executor_(executor),
      has_few_work_queues_(has_few_work_queues(topology)),
      state_(executor.allocate_private(sizeof(p2p::EngineState) +
                                       (static_cast<std::size_t>(host_group.size()) * sizeof(p2p::PeerState)))),
      host_words_(executor.allocate_mailbox(sizeof(p2p::HostWords))),
      host_(*reinterpret_cast<p2p::HostWords*>(host_words_.get())),
      connections_(host_group, topology, backend, executor, host_),
      endpoint_{comm,
                reinterpret_cast<p2p::EngineState*>(state_.get()),
                &host_,
                control_blocks,
                connections_.channels(),
                connections_.chunk_bytes(),
                connections_.buffer_bytes()},
      records_(executor),
      pollers_(executor, endpoint_, connections_.blocks(), topology.gpu.has_value()) {
  link_->messenger = this;
}

Messenger::~Messenger() {
  pollers_.stop();
  const std::scoped_lock lock(link_->mutex);
  link_->messenger = nullptr;
}

void Messenger::prepare(std::span<Descriptor> messages, Flow flow, const char* operation) {
  if (const Descriptor* excess = flow == Flow::async ? outstanding_.first_excess(messages) : nullptr) {
    const std::string peer = excess->peer == p2p::any_peer ? "any rank" : text("rank ", host_group_.name(excess->peer));
    throw InvalidArgument(
        text(operation, ": more than ", request_limit, excess->sends ? " sends to " : " receives from ", peer,
             " would be outstanding; let some of them complete first"),
        -1, operation);
  }
  for (Descriptor& message : messages) {
    const bool any = message.peer == p2p::any_peer;
    const auto largest = static_cast<int>(p2p::class_of(message.bytes));
    // A sender that buffers does not know how the message will be received.
    const bool may_be_buffered =
        !message.sends && message.may_be_large() && (message.up_to || message.bytes <= connections_.buffer_bytes());
    if (may_be_buffered) message.by_engine = false;
    for (int peer = any ? 0 : message.peer; peer < (any ? host_group_.size() : message.peer + 1); ++peer) {
      if (may_be_buffered) connections_.open(peer, false, SizeClass::buffered);
      for (int size = message.up_to ? 0 : largest; size <= largest; ++size)
        message.slots = connections_.open(peer, message.sends, static_cast<SizeClass>(size));
    }
    message.queue = message.sends ? connections_.queue_for(message.peer, message.tag)
                                  : static_cast<std::uint8_t>(p2p::queue_for(message.tag));
  }
  buffers_for(messages, flow);
}

bool Messenger::may_buffer(std::size_t bytes, std::size_t request_bytes) const {
  return bytes > eager_limit && bytes <= connections_.buffer_bytes() &&
         static_cast<double>(request_bytes) * topology_.speed.sent_us <= longest_post_us;
}

std::vector<std::byte*> Messenger::buffers_for(std::span<const Descriptor> messages, Flow flow) {
  std::size_t request_bytes = 0;
  for (const Descriptor& message : messages) {
    request_bytes += flow == Flow::async ? message.bytes : 0;
    if (!may_buffer(message.bytes, request_bytes) || message.by_engine) return {};
  }
  if (!may_skip_engine(messages)) return {};
  for (const Descriptor& message : messages) {
    if (message.sends && !connections_.claim_buffers(message.peer, message.tag)) return {};
  }
  std::vector<std::byte*> buffers;
  buffers.reserve(messages.size());
  for (const Descriptor& message : messages)
    buffers.push_back(connections_.open(message.peer, message.sends, SizeClass::buffered));
  return buffers;
}

p2p::Call Messenger::call_for(const PostedBatch& posted_batch, Role role) const {
  return {.at = endpoint_,
          .ops = posted_batch.records->ops,
          .outcomes = posted_batch.records->outcomes,
          .total = static_cast<std::uint32_t>(posted_batch.messages),
          .role = role};
}

std::shared_ptr<PostedBatch> Messenger::post(const char* operation, std::span<const Descriptor> messages,
                                             StreamRef stream, Flow flow) {
  const auto capture = executor_.capture_of(stream);
  const auto posted_batch = std::make_shared<PostedBatch>();
  posted_batch->link = link_;
  posted_batch->messages = messages.size();
  const std::vector<std::byte*> buffers = buffers_for(messages, flow);
  posted_batch->buffered = !buffers.empty();
  posted_batch->large = posted_batch->buffered
                            ? late_among_buffered(messages)
                            : static_cast<std::size_t>(std::ranges::count_if(messages, &Descriptor::may_be_large));
  posted_batch->waits_by_itself = flow == Flow::in_stream || std::ranges::any_of(messages, &Descriptor::by_engine);
  const bool pends = !posted_batch->waits_by_itself;
  if (pends) pollers_.expect_request();
  posted_batch->records = records_.take(messages.size());

  const Role request = capture ? Role::post_in_graph : Role::post;
  p2p::Call call = call_for(*posted_batch, pends ? request : Role::wait);
  if (flow == Flow::in_stream) call.outcomes = nullptr;
  call.has_poller = pends && !capture && (posted_batch->large != 0 || has_few_work_queues_);
  LaunchPlan plan(call, connections_.blocks(), connections_.quick_blocks());
  posted_batch->buffered ? plan.post_buffered(messages, buffers) : plan.post(messages);
  if (flow == Flow::async) plan.sequence.placement = pends ? exec::Placement::brief : async_placement_for(messages);
  if (capture) {
    executor_.keep_with_graph(posted_batch->records, stream);
    join_branch(operation, stream, *capture);
    plan.sequence.keys.push_back(key_of(*posted_batch->records));
  }
  posted_batch->posted = executor_.launch(operation, plan.sequence, stream);

  latest_.store(posted_batch.get(), std::memory_order_relaxed);

  if (capture && pends) capture_request(operation, *posted_batch, stream, *capture);
  if (!capture)
    outstanding_.add(posted_batch->posted, *posted_batch, flow == Flow::async ? messages : messages.first(0));
  if (call.has_poller) pollers_.follow(posted_batch->posted, posted_batch->large != 0);
  return posted_batch;
}

void Messenger::capture_request(const char* operation, PostedBatch& posted_batch, StreamRef stream,
                                std::uint64_t capture) {
  // Buffered messages move without one, and any that is left to the engine is short enough to move during the wait.
  if (posted_batch.large != 0 && !posted_batch.buffered) {
    LaunchPlan poller(call_for(posted_batch, Role::graph_poller), connections_.blocks());
    poller.follow(posted_batch.large);
    poller.sequence.keys = {key_of(*posted_batch.records)};
    poller.sequence.placement = exec::Placement::brief;
    posted_batch.poller = executor_.launch(operation, poller.sequence, stream);
  }
  const std::scoped_lock lock(branches_mutex_);
  if (posted_batch.posted->is_plain_branch()) branches_[stream.cuda()] = {capture, posted_batch.posted};
}

/// A graph may run its branches one after another. So a post must come before the stream's next call, which may wait.
void Messenger::join_branch(const char* operation, StreamRef stream, std::uint64_t capture) {
  std::unique_lock lock(branches_mutex_);
  const auto branch = branches_.extract(stream.cuda());
  lock.unlock();
  if (branch && branch.mapped().capture == capture) branch.mapped().post->hold(operation, stream);
}

bool Messenger::follow_post(const char* operation, PostedBatch& posted_batch, StreamRef stream) {
  bool comes_next = latest_.load(std::memory_order_relaxed) == &posted_batch;
  if (posted_batch.captured()) {
    const std::scoped_lock lock(branches_mutex_);
    const auto branch = branches_.find(stream.cuda());
    comes_next = branch != branches_.end() && branch->second.post == posted_batch.posted &&
                 posted_batch.posted->was_last_in(stream, posted_batch.poller ? 1 : 0);
  }
  const auto& last = posted_batch.poller ? posted_batch.poller : posted_batch.posted;
  last->hold(operation, stream);
  posted_batch.holds = posted_batch.posted->holds = last->holds.load();
  if (comes_next) kernel::store<kernel::Order::synchronizing>(&posted_batch.records->outcomes->awaited, 1);
  if (!posted_batch.captured()) return false;

  join_branch(operation, stream, executor_.capture_of(stream).value_or(0));
  if (comes_next && posted_batch.large == 0) posted_batch.waits_by_itself = true;  // a short exchange stays one launch
  // The host does not see a graph's replays, and a relaunch that it started during one could be too late.
  if (!comes_next && has_few_work_queues_) executor_.keep_with_graph(pollers_.keep_on_call(), stream);
  return comes_next;
}

void Messenger::wait(const char* operation, PostedBatch& posted_batch, std::optional<StreamRef> stream) {
  const bool post_waits = stream && follow_post(operation, posted_batch, *stream);
  if (posted_batch.waits_by_itself || (!posted_batch.captured() && posted_batch.passed())) return;
  LaunchPlan plan(call_for(posted_batch, Role::wait), connections_.blocks());
  plan.follow(posted_batch.large, post_waits && posted_batch.buffered);
  plan.sequence.placement = stream ? exec::Placement::in_stream : exec::Placement::detached;
  auto end = executor_.launch(operation, plan.sequence, stream.value_or(StreamRef{}));
  if (!posted_batch.captured()) outstanding_.add(std::move(end), posted_batch, {});
}

bool Messenger::has_pending() const { return kernel::load<kernel::Order::synchronizing>(&host_.in_background) != 0; }

bool Messenger::has_finished(runtime::Unmatched unmatched) {
  const std::scoped_lock finishing(finish_mutex_);
  if (!executor_.idle()) return false;
  if (has_pending() && (closed_ || unmatched == runtime::Unmatched::awaited)) {
    launch_finish(closed_ ? Role::close : Role::finish);  // also if the last was interrupted
    return false;
  }
  if (unmatched == runtime::Unmatched::awaited) return true;
  if (closed_) return executor_.background_idle();
  const std::unique_lock lock(link_->mutex, std::try_to_lock);
  if (!lock || !executor_.idle()) return false;  // a request's wait has come first
  link_->messenger = nullptr;
  closed_ = true;
  pollers_.stop();
  if (!connections_.stop_answering()) return true;
  launch_finish(Role::close);
  return false;
}

void Messenger::launch_finish(Role role) {
  constexpr const char* operation = "finish";
  LaunchPlan plan({.at = endpoint_, .role = role}, connections_.blocks());
  plan.follow(has_pending() ? 1 : 0);
  plan.sequence.placement = topology_.gpu ? exec::Placement::detached : exec::Placement::in_stream;
  executor_.launch(operation, plan.sequence, {});
}

}  // namespace peerheap::ops

namespace peerheap::runtime {

std::size_t MessageService::window_bytes(int ranks) {
  return static_cast<std::size_t>(ranks) * sizeof(kernel::p2p::ControlBlock);
}

std::unique_ptr<MessageService> MessageService::make(bootstrap::HostGroup& host_group, const Topology& topology,
                                                     memory::Backend& backend, exec::Executor& executor,
                                                     const kernel::Handle& comm, std::uint32_t offset) {
  return std::make_unique<ops::Messenger>(host_group, topology, backend, executor, comm, offset);
}

}  // namespace peerheap::runtime
