#include "work.hpp"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace peerheap_torch {
namespace {

std::optional<Tensors> profiled_inputs(const Call& call) {
  if (!at::hasCallbacks()) return std::nullopt;
  return call.inputs.empty() ? call.outputs : call.inputs;
}

/// peerheap's status, or that of a failure from elsewhere.
peerheap_status status_of(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
    return PEERHEAP_SUCCESS;
  } catch (const Error& error) {
    return error.status;
  } catch (const std::exception&) {
    return PEERHEAP_SYSTEM_ERROR;
  }
}

void complete_result(c10::ivalue::Future& future, const std::exception_ptr& failure) {
  auto result = failure ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS;
  if (status_of(failure) == PEERHEAP_TIMEOUT) result = c10d::WorkResult::TIMEOUT;
  future.markCompleted(c10::IValue(static_cast<std::uint8_t>(result)));
}

Error not_complete_after(Timeout timeout) {
  return make_error(PEERHEAP_TIMEOUT, "wait", "the call was not complete after ",
                    std::chrono::duration<double>(timeout).count(), " s");
}

}  // namespace

Work::Work(std::shared_ptr<Transport> transport, const Call& call)
    : c10d::Work(transport->rank, call.type, at::hasCallbacks() ? call.title : nullptr, profiled_inputs(call)),
      transport_(std::move(transport)),
      outputs_(call.outputs),
      sequence_(call.sequence) {}

void Work::settle(const std::exception_ptr& failure) {
  std::vector<FuturePtr> futures;
  std::vector<FuturePtr> result_futures;
  {
    const std::scoped_lock lock(futures_mutex_);
    if (settled_) return;
    failure_ = failure;
    futures.swap(futures_);
    result_futures.swap(result_futures_);
    // Closing the group cancels a receive, which is no failure of the program's.
    const bool counts = failure && (settles_by_itself() || status_of(failure) != PEERHEAP_INVALID_ARGUMENT);
    if (counts) note_failure(*transport_, failure, Heard::not_yet);
    settled_ = true;
  }
  finish(failure);
  for (const FuturePtr& future : result_futures) complete_result(*future, failure);
  if (futures.empty()) return;
  run_callbacks([self = c10::intrusive_ptr<Work>::reclaim_copy(this), futures = std::move(futures), failure] {
    for (const FuturePtr& future : futures) self->complete(*future, failure);
  });
}

void Work::complete(c10::ivalue::Future& future, const std::exception_ptr& failure) const {
  if (!failure) return future.markCompleted(c10::IValue(outputs_));
  note_failure(*transport_, failure, Heard::now);
  future.setError(failure);
}

void Work::end_profiler_event() {
  if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
}

std::exception_ptr Work::exception() const {
  if (!settled_ || !failure_) return nullptr;
  note_failure(*transport_, failure_, Heard::now);
  return failure_;
}

void Work::throw_if_failed() const {
  if (settled_ && failure_) std::rethrow_exception(failure_);
}

bool Work::advance() {
  if (settled_) return true;
  std::exception_ptr failure;
  try {
    if (!poll()) return false;
  } catch (const std::exception&) {
    failure = std::current_exception();
    if (status_of(failure) == PEERHEAP_INVALID_ARGUMENT) throw;  // the question is refused, as under capture
  }
  settle(failure);
  return true;
}

bool Work::isCompleted() { return advance(); }

bool Work::wait(Timeout timeout) {
  const GilRelease released;
  if (timeout > kNoTimeout && !poll_until([this] { return advance(); }, Clock::now() + timeout))
    throw not_complete_after(timeout);
  try {
    join();
    if (!is_waited_in_stream()) settle(nullptr);
    throw_if_failed();
  } catch (const std::runtime_error&) {  // a signal handler's exception is none
    const auto failure = std::current_exception();
    if (status_of(failure) != PEERHEAP_INVALID_ARGUMENT) settle(failure);
    note_failure(*transport_, failure, Heard::now);
    throw;
  }
  c10d::Work::synchronize();  // which takes it off the functional collectives' list
  return true;
}

Tensors Work::result() {
  wait(kNoTimeout);
  return outputs_;
}

// The future's wait may be long, so each takes the next of 32 streams, of a priority that little else uses.
c10::Stream Work::stream_for_future() const {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getNewStream(transport_->device, /*priority=*/-2);
}

void Work::follow(Clock::time_point deadline) {
  if (settles_by_itself()) return;
  watch([self = c10::intrusive_ptr<Work>::reclaim_copy(this), deadline] {
    try {
      if (self->advance()) return true;
      if (Clock::now() < deadline) return false;
      self->transport_->abort();  // or its receive would take a later message
      throw not_complete_after(self->getTimeout());
    } catch (const std::exception&) {
      self->settle(std::current_exception());
      return true;
    }
  });
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  const auto type = c10::ListType::ofTensors();
  if (is_waited_in_stream()) {
    auto future = c10::make_intrusive<c10::ivalue::Future>(type, std::vector{transport_->device});
    const c10::StreamGuard guard(stream_for_future());  // where the future records its events
    wait(kNoTimeout);
    complete(*future, nullptr);
    return future;
  }
  auto future = c10::make_intrusive<c10::ivalue::Future>(type);
  std::unique_lock lock(futures_mutex_);
  const bool ended = settled_;
  if (!ended) futures_.push_back(future);
  lock.unlock();
  // Polling starts no deadline, so a future has its own.
  ended ? complete(*future, failure_) : follow(Clock::now() + getTimeout());
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  std::unique_lock lock(futures_mutex_);
  const bool ended = settled_;
  if (!ended) result_futures_.push_back(future);
  lock.unlock();
  ended ? complete_result(*future, failure_) : follow(Clock::time_point::max());
  return future;
}

bool CoalescedWork::poll() {
  return std::ranges::all_of(parts_, [](const auto& part) {
    if (!part->isCompleted()) return false;
    if (const auto failure = part->c10d::Work::exception()) std::rethrow_exception(failure);
    return true;
  });
}

void CoalescedWork::join() {
  for (const auto& part : parts_) part->wait(kNoTimeout);
}

bool CoalescedWork::is_waited_in_stream() const {
  return !parts_.empty() && std::ranges::all_of(parts_, [](const auto& part) { return part->is_waited_in_stream(); });
}

}  // namespace peerheap_torch
