#include "ops/p2p/request.hpp"

#include "base/profiler_range.hpp"
#include "base/text.hpp"
#include "peerheap/messages.hpp"

namespace peerheap {
namespace {

/// A request outlives its communicator, whose handler has then had any failure.
void check_health(const detail::RequestState& state) {
  if (*state.context != nullptr) detail::Context::usable(*state.context).watchdog().check();
}

void check_not_cancelled(const char* operation, const detail::RequestState& state) {
  if (*state.context == nullptr && state.posted_batch) state.posted_batch->check_not_cancelled(operation);
}

const detail::RequestState::Message& message_of(const char* operation, const detail::RequestState* state,
                                                std::size_t index) {
  const std::size_t count = state != nullptr ? state->messages.size() : 0;
  if (state != nullptr) check_not_cancelled(operation, *state);
  if (index >= count)
    throw InvalidArgument(text(operation, ": there is no message ", index, " in a request of ", count));
  return state->messages[index];
}

/// Waits for a receive, and gives its Outcome's result; nothing if the thread is interrupted.
std::optional<kernel::Word> await_result(const char* operation, const detail::RequestState& state, std::size_t record) {
  check_health(state);
  ops::PostedBatch& posted_batch = *state.posted_batch;
  if (!posted_batch.passed()) posted_batch.wait_async(operation);
  if (!os::poll_unless_interrupted([&] { return posted_batch.passed(); })) return std::nullopt;
  check_health(state);
  posted_batch.check_not_cancelled(operation);
  const kernel::Word result = posted_batch.result(record);
  if (result == 0 || result == kernel::p2p::Outcome::failed)
    throw InvalidArgument(text(operation, ": the receive has failed, or its graph has not been replayed"));
  return result;
}

}  // namespace

Request detail::make_request(std::shared_ptr<RequestState> state) noexcept {
  Request request;
  request.state_ = std::move(state);
  return request;
}

const detail::RequestState* detail::state_of(const Request& request) noexcept { return request.state_.get(); }

void Request::wait(StreamRef stream) const {
  if (!state_) return;
  const ops::ProfilerRange range("wait");
  if (*state_->context != nullptr) detail::Context::usable(*state_->context);
  // First, so that a caller who catches a failure can still rely on the stream's order to free the arrays.
  state_->end->hold("wait", stream);
  check_health(*state_);
}

bool Request::done() const {
  if (!state_) return true;
  if (state_->end->captured())
    throw InvalidArgument("done: the request is a graph's, whose replays it knows nothing of");
  if (*state_->context != nullptr) detail::Context::usable(*state_->context);
  const bool passed = state_->end->passed();
  if (!passed && state_->posted_batch) state_->posted_batch->nudge();
  check_health(*state_);
  if (passed) check_not_cancelled("done", *state_);
  return passed;
}

std::size_t Request::length(std::size_t index) const {
  const auto& message = message_of("length", state_.get(), index);
  if (!message.up_to) return message.elements;
  const auto result = await_result("length", *state_, message.record);
  return result ? kernel::p2p::Outcome::bytes_of(*result) / message.element_bytes : 0;
}

int Request::source(std::size_t index) const {
  const auto& message = message_of("source", state_.get(), index);
  if (message.source != any_source) return message.source;
  const auto result = await_result("source", *state_, message.record);
  return result ? kernel::p2p::Outcome::sender_of(*result) : any_source;
}

}  // namespace peerheap
