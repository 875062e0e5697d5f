#include "ops/p2p/messenger.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/p2p/launch_plan.hpp"

namespace peerheap::ops {
namespace {

using p2p::Descriptor;
using p2p::Role;
using p2p::SizeClass;

/// Then streams are likely to share one, and a relay could not start beside a collective that waits for a peer.
bool has_few_work_queues(const Site& site) {
  return site.gpu && exec::chosen_work_queues().value_or(site.gpu->under_mps ? 2 : 8) < 8;
}

/// One that no message has, so that a graph's escort follows its post.
std::uint64_t key_of(const Records& records) {
  return (std::uint64_t{1} << 62) | reinterpret_cast<std::uintptr_t>(records.ops);
}

}  // namespace

exec::Placement aside_for(std::span<const Descriptor> messages) {
  return std::ranges::all_of(messages, &Descriptor::sends) ? exec::Placement::aside_sending
                                                           : exec::Placement::aside_receiving;
}

std::size_t MessageService::window_bytes(int ranks) {
  return static_cast<std::size_t>(ranks) * sizeof(p2p::ControlBlock);
}

std::unique_ptr<MessageService> MessageService::make(bootstrap::Team& team, const Site& site, memory::Backend& backend,
                                                     exec::Executor& executor, const protocol::Handle& comm,
                                                     std::uint32_t offset) {
  return std::make_unique<Messenger>(team, site, backend, executor, comm, offset);
}

Messenger::Messenger(bootstrap::Team& team, const Site& site, memory::Backend& backend, exec::Executor& executor,
                     const protocol::Handle& comm, std::uint32_t control_blocks)
    : team_(team),
      executor_(executor),
      on_gpu_(site.gpu.has_value()),
      has_few_work_queues_(has_few_work_queues(site)),
      state_(executor.allocate_private(sizeof(p2p::EngineState) +
                                       (static_cast<std::size_t>(team.size()) * sizeof(p2p::PeerState)))),
      host_words_(executor.allocate_mailbox(sizeof(p2p::HostWords))),
      host_(*reinterpret_cast<p2p::HostWords*>(host_words_.get())),
      connections_(team, site, backend, executor, host_),
      endpoint_{comm,
                reinterpret_cast<p2p::EngineState*>(state_.get()),
                &host_,
                control_blocks,
                connections_.strands(),
                connections_.chunk_bytes()},
      records_(executor),
      escorts_(executor, endpoint_, connections_.blocks(), on_gpu_) {
  link_->messenger = this;
}

Messenger::~Messenger() {
  escorts_.stop();
  const std::scoped_lock lock(link_->mutex);
  link_->messenger = nullptr;
}

void Messenger::prepare(std::span<Descriptor> messages, Flow flow, const char* operation) {
  if (const Descriptor* excess = flow == Flow::aside ? outstanding_.first_excess(messages) : nullptr) {
    const std::string peer = excess->peer == p2p::any_peer ? "any rank" : text("rank ", team_.name(excess->peer));
    throw InvalidArgument(
        text(operation, ": more than ", request_limit, excess->sends ? " sends to " : " receives from ", peer,
             " would be outstanding; let some of them complete first"),
        -1, operation);
  }
  for (Descriptor& message : messages) {
    const bool any = message.peer == p2p::any_peer;
    const auto largest = static_cast<int>(p2p::class_of(message.bytes));
    for (int peer = any ? 0 : message.peer; peer < (any ? team_.size() : message.peer + 1); ++peer) {
      for (int size = message.up_to ? 0 : largest; size <= largest; ++size)
        message.slots = connections_.open(peer, message.sends, static_cast<SizeClass>(size));
    }
    message.queue = message.sends ? connections_.queue_for(message.peer, message.tag)
                                  : static_cast<std::uint8_t>(p2p::queue_for(message.tag));
  }
}

p2p::Call Messenger::call_for(const Delivery& delivery, Role role) const {
  return {.at = endpoint_,
          .ops = delivery.records->ops,
          .outcomes = delivery.records->outcomes,
          .total = static_cast<std::uint32_t>(delivery.messages),
          .role = role};
}

std::shared_ptr<Delivery> Messenger::post(const char* operation, std::span<const Descriptor> messages, StreamRef stream,
                                          Flow flow) {
  const auto capture = executor_.capture_of(stream);
  const auto delivery = std::make_shared<Delivery>();
  delivery->link = link_;
  delivery->messages = messages.size();
  delivery->large = static_cast<std::size_t>(std::ranges::count_if(messages, &Descriptor::may_be_large));
  delivery->waits_by_itself = flow == Flow::in_stream || std::ranges::any_of(messages, &Descriptor::by_engine);
  const bool pends = !delivery->waits_by_itself;
  if (pends) escorts_.expect_request();
  delivery->records = records_.take(messages.size());

  const Role request = capture ? Role::post_in_graph : Role::post;
  p2p::Call call = call_for(*delivery, pends ? request : Role::wait);
  if (flow == Flow::in_stream) call.outcomes = nullptr;
  call.escorted = pends && !capture && (delivery->large != 0 || has_few_work_queues_);
  LaunchPlan plan(call, connections_.blocks());
  plan.post(messages);
  if (flow == Flow::aside) plan.chain.placement = pends ? exec::Placement::brief : aside_for(messages);
  if (capture) {
    executor_.keep_with_graph(delivery->records, stream);
    join_branch(operation, stream, *capture);
    plan.chain.keys.push_back(key_of(*delivery->records));
  }
  delivery->posted = executor_.launch(operation, plan.chain, stream);

  latest_.store(delivery.get(), std::memory_order_relaxed);

  if (capture && pends) capture_request(operation, *delivery, stream, *capture);
  if (!capture) outstanding_.add(delivery->posted, *delivery, flow == Flow::aside ? messages : messages.first(0));
  if (call.escorted) escorts_.follow(delivery->posted, delivery->large != 0);
  return delivery;
}

void Messenger::capture_request(const char* operation, Delivery& delivery, StreamRef stream, std::uint64_t capture) {
  if (delivery.large != 0) {
    LaunchPlan escort(call_for(delivery, Role::graph_escort), connections_.blocks());
    escort.follow(delivery.large);
    escort.chain.keys = {key_of(*delivery.records)};
    escort.chain.placement = exec::Placement::brief;
    delivery.escort = executor_.launch(operation, escort.chain, stream);
  }
  const std::scoped_lock lock(branches_mutex_);
  if (delivery.posted->is_plain_branch()) branches_[stream.cuda()] = {capture, delivery.posted};
}

/// A graph may run its branches one after another. So a post must come before the stream's next call, which may wait.
void Messenger::join_branch(const char* operation, StreamRef stream, std::uint64_t capture) {
  std::unique_lock lock(branches_mutex_);
  const auto branch = branches_.extract(stream.cuda());
  lock.unlock();
  if (branch && branch.mapped().capture == capture) branch.mapped().post->hold(operation, stream);
}

void Messenger::follow_post(const char* operation, Delivery& delivery, StreamRef stream) {
  bool comes_next = latest_.load(std::memory_order_relaxed) == &delivery;
  if (delivery.captured()) {
    const std::scoped_lock lock(branches_mutex_);
    const auto branch = branches_.find(stream.cuda());
    comes_next = branch != branches_.end() && branch->second.post == delivery.posted &&
                 delivery.posted->was_last_in(stream, delivery.escort ? 1 : 0);
  }
  const auto& last = delivery.escort ? delivery.escort : delivery.posted;
  last->hold(operation, stream);
  delivery.holds = delivery.posted->holds = last->holds.load();
  if (comes_next) protocol::store<protocol::Order::synchronizing>(&delivery.records->outcomes->awaited, 1);
  if (!delivery.captured()) return;

  join_branch(operation, stream, executor_.capture_of(stream).value_or(0));
  if (comes_next && delivery.large == 0) delivery.waits_by_itself = true;  // a short exchange stays one launch
  // The host does not see a graph's replays, and a relay that it started during one could be too late.
  if (!comes_next && has_few_work_queues_) executor_.keep_with_graph(escorts_.keep_on_call(), stream);
}

void Messenger::wait(const char* operation, Delivery& delivery, std::optional<StreamRef> stream) {
  if (stream) follow_post(operation, delivery, *stream);
  if (delivery.waits_by_itself || (!delivery.captured() && delivery.passed())) return;
  LaunchPlan plan(call_for(delivery, Role::wait), connections_.blocks());
  plan.follow(delivery.large);
  plan.chain.placement = stream ? exec::Placement::in_stream : exec::Placement::detached;
  auto end = executor_.launch(operation, plan.chain, stream.value_or(StreamRef{}));
  if (!delivery.captured()) outstanding_.add(std::move(end), delivery, {});
}

bool Messenger::has_pending() const {
  return protocol::load<protocol::Order::synchronizing>(&host_.in_background) != 0;
}

bool Messenger::has_finished(Unmatched unmatched) {
  const std::scoped_lock finishing(finish_mutex_);
  if (!executor_.idle()) return false;
  if (has_pending() && (closed_ || unmatched == Unmatched::awaited)) {
    launch_finish(closed_ ? Role::close : Role::finish);  // also if the last was interrupted
    return false;
  }
  if (unmatched == Unmatched::awaited) return true;
  if (closed_) return executor_.background_idle();
  const std::unique_lock lock(link_->mutex, std::try_to_lock);
  if (!lock || !executor_.idle()) return false;  // a request's wait has come first
  link_->messenger = nullptr;
  closed_ = true;
  escorts_.stop();
  if (!connections_.stop_answering()) return true;
  launch_finish(Role::close);
  return false;
}

void Messenger::launch_finish(Role role) {
  constexpr const char* operation = "finish";
  LaunchPlan plan({.at = endpoint_, .role = role}, connections_.blocks());
  plan.follow(has_pending() ? 1 : 0);
  plan.chain.placement = on_gpu_ ? exec::Placement::detached : exec::Placement::in_stream;
  executor_.launch(operation, plan.chain, {});
}

}  // namespace peerheap::ops
