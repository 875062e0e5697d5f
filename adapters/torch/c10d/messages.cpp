// The Work of sends and receives. They hold no stream or thread until they are waited for.
#include "batch.hpp"
#include "runner.hpp"

namespace peerheap_torch {
namespace {

/// A batch on its way, and the memory that it uses. It outlives a Work that is dropped too early.
class Transfer {
 public:
  Transfer(const Runner& runner, std::span<const Message> messages)
      : transport_(runner.transport), gpu_(runner.gpu), batch_(*transport_, messages, Batch::From::user) {}

  [[nodiscard]] bool holds_memory() const { return !released_; }
  int source() { return batch_.request().source(); }

  void wait() {
    batch_.request().wait();
    finish(/*in_stream=*/gpu_ != nullptr);
    if (gpu_) unpacked_.block(gpu_->current());
  }

  /// True only once the values are in their tensors, for any stream to read.
  bool done() {
    if (!batch_.request().done()) return false;
    if (!gpu_ || !has_detours_) {
      finish(/*in_stream=*/false);
      return true;
    }
    const Gpu::Scope scope(*gpu_);
    const c10::StreamGuard guard(gpu_->for_unpacking());
    finish(/*in_stream=*/true);
    return unpacked_.query();
  }

  /// For the watcher thread.
  bool try_to_end() noexcept {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
    try {
      return done();
    } catch (const std::exception& failure) {
      const auto* ours = dynamic_cast<const Error*>(&failure);
      if (ours != nullptr && ours->status == PEERHEAP_INVALID_ARGUMENT) return true;  // it is cancelled, or a graph's
      note_failure(*transport_, std::current_exception(), Heard::not_yet);
      transport_->keep_to_the_end(memory_);
      return true;
    }
  }

 private:
  /// Once the messages are complete, or in a current stream that comes after them. The tensors may have been allocated
  /// on any other.
  void finish(bool in_stream) {
    Tensors tensors;
    std::vector<c10::Storage> memory;
    const std::scoped_lock lock(mutex_);
    if (released_) return;
    if (has_detours_) {
      const Untracked untracked;
      batch_.unpack();
      if (in_stream) unpacked_.record(gpu_->current());
    }
    if (in_stream) gpu_->record_use(memory_, gpu_->current());
    tensors = batch_.release();
    memory.swap(memory_);
    released_ = true;
  }

  std::shared_ptr<Transport> transport_;
  std::shared_ptr<Gpu> gpu_;
  Batch batch_;
  bool has_detours_ = batch_.has_detours();
  std::vector<c10::Storage> memory_ = batch_.memory();
  std::mutex mutex_;
  std::atomic<bool> released_ = false;
  c10::Event unpacked_{c10::kCUDA};  // until it is recorded, it has passed and holds nothing
};

class MessageWork final : public Work {
 public:
  MessageWork(const Runner& runner, const Call& call, std::span<const Message> messages)
      : Work(runner.transport, call) {
    const Untracked untracked;
    transfer_ = std::make_shared<Transfer>(runner, messages);
    if (runner.gpu) end_profiler_event();
  }

  MessageWork(const MessageWork&) = delete;
  MessageWork& operator=(const MessageWork&) = delete;

  ~MessageWork() override {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
    if (transfer_->holds_memory()) watch([transfer = transfer_] { return transfer->try_to_end(); });
  }

  bool poll() override { return transfer_->done(); }
  void join() override { transfer_->wait(); }
  [[nodiscard]] bool is_waited_in_stream() const override { return transport_->device.is_cuda(); }

  [[nodiscard]] int sourceRank() const override {
    const GilRelease released;
    return transfer_->source();
  }

 private:
  std::shared_ptr<Transfer> transfer_;
};

}  // namespace

c10::intrusive_ptr<Work> post_messages(const Runner& runner, const Call& call, std::span<const Message> messages) {
  try {
    return c10::make_intrusive<MessageWork>(runner, call, messages);
  } catch (const std::runtime_error&) {
    note_failure(*runner.transport, std::current_exception(), Heard::now);
    throw;
  }
}

}  // namespace peerheap_torch
