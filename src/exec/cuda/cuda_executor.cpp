#include <fcntl.h>

#include <array>
#include <tuple>
#include <vector>

#include "base/os/fd.hpp"
#include "base/text.hpp"
#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/driver.hpp"
#include "exec/cuda/gpu.hpp"
#include "exec/cuda/sequences.hpp"
#include "exec/cuda/stream_order.hpp"
#include "exec/cuda/stream_slots.hpp"
#include "exec/cuda/tasks.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {
namespace {

class EventMarker final : public Marker {
 public:
  explicit EventMarker(int gpu) { event_.record_all_streams(gpu); }
  [[nodiscard]] bool passed() const override { return event_.passed(); }

 private:
  Event event_;
};

/// Has the kernel read the byte, since it returns an error where we would fault.
bool cpu_can_read(const void* address) {
  std::array<int, 2> ends{-1, -1};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) os::throw_system_error("cannot create a pipe");
  const os::Fd out(ends[0]);
  const os::Fd in(ends[1]);
  return ::write(in.get(), address, 1) == 1;
}

class CudaExecutor final : public Executor {
 public:
  /// The GPU must be current.
  CudaExecutor(const Gpu& gpu, CudaExecutorOptions options)
      : gpu_(gpu.ordinal),
        context_(context_of(gpu_)),
        shares_context_(options.shares_context),
        first_uses_(options.shares_context),
        tasks_(*this, options.dependent_launch && gpu.capability >= 90, first_uses_, spare_stream_),
        stream_slots_(first_uses_),
        sequences_(context_, work_queues(), first_uses_) {}

  void launch(const char* operation, const Launch& launch, StreamRef stream) override {
    const GpuScope scope(context_);
    const StreamState state = begin(operation, stream);
    if (launch.ordering == Ordering::collective) {
      order_.collective(state, [&] {
        tasks_.launch(operation, launch, state.stream);
        return state.stream;
      });
    } else {
      tasks_.launch(operation, launch, state.stream);
      order_.note(state);
    }
  }

  std::shared_ptr<Completion> launch(const char* operation, const TaskSequence& sequence, StreamRef stream) override {
    const GpuScope scope(context_);
    const StreamState state = sequence.placement == Placement::detached ? StreamState{} : begin(operation, stream);
    return sequences_.add(sequence, state, [&](cudaStream_t chosen) {
      for (const Task& task : sequence.tasks) tasks_.enqueue(operation, task, chosen, HostCopies::by_engine);
    });
  }

  std::shared_ptr<Completion> launch(const char* operation, Schedule schedule, StreamRef stream) override {
    const GpuScope scope(context_);
    const StreamState state = begin(operation, stream);
    // A graph's copies by engine get in line with its other branches, and with the graphs of other threads. So they
    // overlap with little, and one that follows a barrier can hold up the copy that the barrier waits for.
    const HostCopies host_copies = state.capture ? HostCopies::by_kernel : HostCopies::by_engine;
    const auto enqueue = [&](const Task& task, cudaStream_t chosen) {
      tasks_.enqueue(operation, task, chosen, host_copies);
    };
    const auto prepare = [&] {
      for (const Schedule::Entry& entry : schedule.entries()) tasks_.prepare(operation, entry.task);
    };
    if (schedule.ordering() == Ordering::stream) {
      prepare();
      for (const Schedule::Entry& entry : schedule.entries()) enqueue(entry.task, state.stream);
      order_.note(state);
      return nullptr;
    }
    std::shared_ptr<CudaCompletion> completion;
    if (schedule.join() == Schedule::Join::later)
      completion = std::make_shared<CudaCompletion>(context_, state.capture);
    order_.collective(state, [&] {
      prepare();
      cudaStream_t end = stream_slots_.add(schedule, state, enqueue);
      if (completion) check(cudaEventRecord(completion->event.get(), end), operation);
      return end;
    });
    return completion;
  }

  void launch_in_background(const Launch& launch, std::size_t stream,
                            const std::shared_ptr<Completion>& after) override {
    constexpr const char* operation = "cannot keep requests moving";
    const GpuScope scope(context_);
    const CaptureExemption exemption;
    cudaStream_t handle = background_.at(stream).get();
    first_uses_.forget_if_idle(handle);
    if (after) check(cudaStreamWaitEvent(handle, dynamic_cast<CudaCompletion&>(*after).event.get()), operation);
    tasks_.launch(operation, launch, handle);
  }

  bool background_idle() noexcept override {
    const GpuVisit visit(context_);
    const CaptureExemption exemption;
    return std::ranges::none_of(background_,
                                [](const OwnedStream& it) { return cudaStreamQuery(it.get()) == cudaErrorNotReady; });
  }

  void keep_with_graph(std::shared_ptr<const void> object, StreamRef stream) override {
    constexpr const char* operation = "cannot capture a message";
    using Owner = std::shared_ptr<const void>;
    const GpuScope scope(context_);
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(stream.cuda(), &status, nullptr, &graph), operation);
    auto owner = std::make_unique<Owner>(std::move(object));
    cudaUserObject_t handle = nullptr;
    const auto drop = [](void* kept) { delete static_cast<Owner*>(kept); };
    check(cudaUserObjectCreate(&handle, owner.get(), drop, 1, cudaUserObjectNoDestructorSync), operation);
    std::ignore = owner.release();
    check(cudaGraphRetainUserObject(graph, handle, 1, cudaGraphUserObjectMove), operation);
  }

  void check_reachable(const char* operation, const char* argument, const void* data, std::size_t bytes,
                       StreamRef stream) const override {
    unsigned type = 0;
    unsigned managed = 0;
    int owner = 0;
    CUdeviceptr start = 0;
    std::size_t size = 0;
    std::array wanted{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                      CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, wanted.size()> answers{&type, &managed, &owner, &start, &size};
    const auto address = reinterpret_cast<CUdeviceptr>(data);
    check(driver().cuPointerGetAttributes(wanted.size(), wanted.data(), answers.data(), address), operation);

    if (type == 0) {
      // What a graph allocates for itself has no attributes until the graph runs.
      const GpuScope scope(context_);
      if (StreamState::of(stream.cuda()).capture && !cpu_can_read(data)) return;
      throw InvalidArgument(text(operation, ": ", argument,
                                 " is host memory or has been freed, and this communicator runs on GPU ", gpu_));
    }
    if (type == CU_MEMORYTYPE_DEVICE && managed == 0 && owner != gpu_ && !is_mapped_here(address)) {
      throw InvalidArgument(
          text(operation, ": ", argument, " is on GPU ", owner, ", and this communicator runs on GPU ", gpu_));
    }
    if (address + bytes > start + size) {
      throw InvalidArgument(text(operation, ": ", argument, " runs ", address + bytes - start - size,
                                 " bytes past the end of its allocation"));
    }
  }

  [[nodiscard]] std::optional<std::uint64_t> capture_of(StreamRef stream) const override {
    const GpuScope scope(context_);
    return capture_in(stream.cuda());
  }

  void synchronize(StreamRef stream) override {
    const GpuScope scope(context_);
    cudaStream_t handle = unwrap("synchronize", stream, context_);
    if (StreamState::of(handle).capture) throw InvalidArgument("synchronize cannot be captured in a CUDA graph");
    const CaptureExemption exemption;
    cudaError_t result = cudaSuccess;
    const bool finished = os::poll_unless_interrupted([&] {
      result = cudaStreamQuery(handle);
      return result != cudaErrorNotReady;
    });
    if (finished) check(result, "synchronize");
  }

  bool idle() noexcept override {
    try {
      const GpuScope scope(context_);
      return order_.idle() && sequences_.idle();
    } catch (const std::exception&) {
      return true;  // CUDA has shut down
    }
  }

  [[nodiscard]] bool has_graphs() const noexcept override { return has_graphs_; }

  std::shared_ptr<const Marker> mark_all_streams() override {
    const GpuScope scope(context_);
    return std::make_shared<EventMarker>(gpu_);
  }

  std::shared_ptr<std::byte> allocate_uninitialized(std::size_t bytes) override {
    const GpuScope scope(context_);
    const CaptureExemption exemption;
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), "cannot allocate counters or tables on the GPU");
    return defer_free_when_dropped(gpu_, {static_cast<std::byte*>(data), &cudaFree});
  }

  std::shared_ptr<std::byte> allocate_mailbox(std::size_t bytes) override { return allocate_pinned(gpu_, bytes); }

  void write(void* destination, const void* source, std::size_t bytes) override {
    const GpuScope scope(context_);
    spare_stream_.run([&](cudaStream_t stream) {
      check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream), "cannot write to the GPU");
    });
  }

  void clear(void* destination, std::size_t bytes) override {
    const GpuScope scope(context_);
    spare_stream_.run(
        [&](cudaStream_t stream) { check(cudaMemsetAsync(destination, 0, bytes, stream), "cannot write to the GPU"); });
  }

 private:
  /// As a peer's copy of a buffer is, of which CUDA says that it is on the peer's GPU.
  [[nodiscard]] bool is_mapped_here(CUdeviceptr address) const {
    const CUmemLocation here{CU_MEM_LOCATION_TYPE_DEVICE, gpu_};
    unsigned long long flags = 0;
    return driver().cuMemGetAccess(&flags, &here, address) == CUDA_SUCCESS &&
           flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }

  StreamState begin(const char* operation, StreamRef stream) {
    const StreamState state = StreamState::of(unwrap(operation, stream, context_));
    if (shares_context_ && (state.stream == nullptr || state.stream == cudaStreamLegacy)) {
      throw InvalidArgument(text(operation,
                                 ": ranks that are threads on one GPU would deadlock on the default stream; "
                                 "give each its own, made with cudaStreamNonBlocking"));
    }
    first_uses_.forget_if_idle(state.stream);
    if (state.capture) has_graphs_ = true;
    return state;
  }

  int gpu_;
  CUcontext context_;
  bool shares_context_;
  std::atomic<bool> has_graphs_ = false;
  FirstUses first_uses_;
  SpareStream spare_stream_;
  CudaTasks tasks_;
  CudaStreamSlots stream_slots_;
  StreamOrder order_;
  CudaSequences sequences_;
  std::vector<OwnedStream> background_ = make_side_streams(background_streams);
};

}  // namespace

std::unique_ptr<Executor> make_cuda_executor(const Gpu& gpu, CudaExecutorOptions options) {
  const GpuScope scope(gpu.ordinal);
  const CaptureExemption exemption;
  return std::make_unique<CudaExecutor>(gpu, options);
}

}  // namespace peerheap::exec
