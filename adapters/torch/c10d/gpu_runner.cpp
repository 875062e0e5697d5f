// On a GPU, an asynchronous call runs on a stream of the group's, beside the caller's later work. The others run on the
// caller's stream.
#include "runner.hpp"

namespace peerheap_torch {
namespace {

/// It holds the call's memory until a stream waits for it, so that the allocator can reuse that memory as promptly as
/// after any kernel. Only a call that nobody waits for needs the allocator to watch the group's stream.
class GpuWork final : public Work {
 public:
  GpuWork(const Runner& runner, const Call& call)
      : Work(runner.transport, call), gpu_(runner.gpu), holds_host_(call.type == c10d::OpType::BARRIER) {
    if (!call.async) return;  // it is as any kernel in the caller's stream
    for (const Tensors* tensors : {&call.inputs, &call.outputs}) {
      for (const Tensor& x : *tensors) {
        if (x.has_storage()) memory_.push_back(x.storage());
      }
    }
  }

  GpuWork(const GpuWork&) = delete;
  GpuWork& operator=(const GpuWork&) = delete;

  ~GpuWork() override {  // NOLINT(bugprone-exception-escape): only if the host is out of memory
    const void* self = this;
    gpu_->latest.compare_exchange_strong(self, nullptr);
    gpu_->record_use(memory_, gpu_->for_collectives);
    gpu_->give_back(std::move(event_));
  }

  /// Makes `side` wait for the current stream.
  void fork(const c10::Stream& side) {
    gpu_->latest = this;
    event_.record(gpu_->current());
    event_.block(side);
  }

  void mark_end(const c10::Stream& stream) {
    event_.record(stream);
    end_profiler_event();
  }

  bool poll() override {
    if (const Gpu::Scope scope(*gpu_); !event_.query()) return false;
    transport_->check();
    return true;
  }

  void join() override {
    const c10::Stream stream = gpu_->current();
    event_.block(stream);
    std::unique_lock lock(mutex_);
    const std::vector<c10::Storage> memory = std::exchange(memory_, {});
    lock.unlock();
    gpu_->record_use(memory, stream);
    if (holds_host_) transport_->synchronize();
  }

  [[nodiscard]] bool is_waited_in_stream() const override { return !holds_host_; }

 protected:
  [[nodiscard]] c10::Stream stream_for_future() const override {
    return gpu_->latest == this ? gpu_->for_collectives : Work::stream_for_future();
  }

 private:
  std::shared_ptr<Gpu> gpu_;
  bool holds_host_;
  c10::Event event_ = gpu_->take_event();
  std::vector<c10::Storage> memory_;
};

class GpuRunner final : public Runner {
 public:
  explicit GpuRunner(const std::shared_ptr<Transport>& moves_by)
      : Runner(moves_by, std::make_shared<Gpu>(moves_by->device)) {}

 private:
  c10::intrusive_ptr<Work> start(const Call& call, Job job) override {
    auto work = c10::make_intrusive<GpuWork>(*this, call);
    // A sparse result is new memory, which must belong to the caller's stream.
    if (!call.async || call.type == c10d::OpType::_ALLREDUCE_SPARSE) {
      run_here(job);
      work->mark_end(gpu->current());
      return work;
    }
    work->fork(gpu->for_collectives);
    const c10::StreamGuard guard(gpu->for_collectives);
    run_here(job);
    work->mark_end(gpu->for_collectives);
    return work;
  }
};

}  // namespace

std::shared_ptr<Runner> make_gpu_runner(const std::shared_ptr<Transport>& transport) {
  return std::make_shared<GpuRunner>(transport);
}

}  // namespace peerheap_torch
