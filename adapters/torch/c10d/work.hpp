// What all of the back end's Work objects share: waiting, failures, futures, and the profiler's event.
#pragma once

#include "background.hpp"

namespace peerheap_torch {

/// One call of the program's.
struct Call {
  c10d::OpType type;
  const char* title;  // "peerheap:" and the operation, as the profiler shows it
  Tensors inputs;
  Tensors outputs;
  bool async;
  std::uint64_t sequence = 0;

  [[nodiscard]] const char* operation() const { return title + sizeof("peerheap"); }
};

class Work : public c10d::Work {
 public:
  Work(std::shared_ptr<Transport> transport, const Call& call);

  bool isCompleted() final;
  [[nodiscard]] bool isSuccess() const final { return exception() == nullptr; }
  [[nodiscard]] std::exception_ptr exception() const final;

  /// With a timeout it blocks the host on a GPU too. The call goes on after that has passed.
  bool wait(Timeout timeout) final;
  void synchronize() final { wait(kNoTimeout); }
  void blockCurrentStream() final { wait(kNoTimeout); }
  Tensors result() final;

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() final;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() final;
  [[nodiscard]] std::uint64_t getSequencenumber() const final { return sequence_; }

  // NOLINTBEGIN(readability-convert-member-functions-to-static): overrides in later releases than 2.11
  [[nodiscard]] bool hasFutureResult() const { return true; }
  [[nodiscard]] Timeout getTimeout() const { return transport_->timeout(); }
  // NOLINTEND(readability-convert-member-functions-to-static)

  /// The call has ended. It completes the futures. Only the first time counts.
  void settle(const std::exception_ptr& failure);

  /// Whether the call has ended, without waiting. Throws its failure.
  virtual bool poll() = 0;

  /// Makes the current stream, or on the CPU this thread, wait for the call. Throws a failure that it knows of.
  virtual void join() = 0;

  /// Whether `join` holds only the current stream, so that a future is complete at once.
  [[nodiscard]] virtual bool is_waited_in_stream() const { return false; }

  [[nodiscard]] const Tensors& outputs() const { return outputs_; }

 protected:
  /// Whether somebody will call `settle` without being asked.
  [[nodiscard]] virtual bool settles_by_itself() const { return false; }

  /// For such a future: a stream that may be made to wait for the call.
  [[nodiscard]] virtual c10::Stream stream_for_future() const;

  /// The profiler shows a GPU's call for as long as it takes the host to queue it.
  void end_profiler_event();

  [[nodiscard]] bool is_settled() const { return settled_; }
  void throw_if_failed() const;

  std::shared_ptr<Transport> transport_;

 private:
  using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

  bool advance();
  void follow(Clock::time_point deadline);
  void complete(c10::ivalue::Future& future, const std::exception_ptr& failure) const;

  Tensors outputs_;
  std::uint64_t sequence_;
  std::atomic<bool> settled_ = false;

  std::mutex futures_mutex_;
  std::exception_ptr failure_;
  std::vector<FuturePtr> futures_;
  std::vector<FuturePtr> result_futures_;
};

/// Several calls as one.
class CoalescedWork final : public Work {
 public:
  using Parts = std::vector<c10::intrusive_ptr<Work>>;

  CoalescedWork(std::shared_ptr<Transport> transport, const Call& call, Parts parts)
      : Work(std::move(transport), call), parts_(std::move(parts)) {
    end_profiler_event();
  }

  bool poll() override;
  void join() override;
  [[nodiscard]] bool is_waited_in_stream() const override;

 private:
  Parts parts_;
};

}  // namespace peerheap_torch
