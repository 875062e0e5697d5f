#include "exec/cuda/streams.hpp"

#include <cstdint>

#include "base/text.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {
namespace {

int gpu_of(CUcontext context) {
  const GpuVisit visit(context);
  CUdevice gpu = 0;
  check(driver().cuCtxGetDevice(&gpu), "cannot use the stream");
  return gpu;
}

}  // namespace

OwnedStream make_stream(StreamPriority priority) {
  int level = 0;
  if (priority == StreamPriority::high)
    check(cudaDeviceGetStreamPriorityRange(nullptr, &level), "cannot create a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, level), "cannot create a stream");
  return {stream, &cudaStreamDestroy};
}

std::vector<OwnedStream> make_side_streams(std::size_t count) {
  std::vector<OwnedStream> streams;
  while (streams.size() < count) streams.push_back(make_stream(StreamPriority::high));
  return streams;
}

void SpareStream::run(const std::function<void(cudaStream_t)>& work) {
  const CaptureExemption exemption;
  std::unique_lock lock(mutex_);
  OwnedStream stream = spare_ ? std::move(spare_) : make_stream();  // another thread may have it
  lock.unlock();
  work(stream.get());
  check(cudaStreamSynchronize(stream.get()), "the GPU has failed");
  lock.lock();
  stream.reset();
  if (!spare_) spare_ = make_stream();
}

cudaStream_t unwrap(const char* operation, StreamRef stream, CUcontext context) {
  if (detail::queue_of(stream) != nullptr) {
    throw InvalidArgument(text(operation, ": this communicator runs on a GPU, and was given a CpuStream"));
  }
  CUcontext owner = nullptr;
  CUgreenCtx part = nullptr;
  check(driver().get_stream_context(stream.cuda(), &owner, &part), "cannot use the stream");
  if (owner != context && gpu_of(owner) != gpu_of(context)) {
    throw InvalidArgument(text(operation, ": the stream is one of GPU ", gpu_of(owner),
                               ", and this communicator runs on GPU ", gpu_of(context)),
                          -1, operation);
  }
  return stream.cuda();
}

std::optional<unsigned long long> capture_in(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &capture), "cannot use the stream");
  return status != cudaStreamCaptureStatusNone ? std::optional(capture) : std::nullopt;
}

StreamState StreamState::of(cudaStream_t stream) {
  // A stream that is being captured does not tell its id. It outlives the capture, so its handle will do.
  if (const auto capture = capture_in(stream)) return {stream, reinterpret_cast<std::uintptr_t>(stream), capture};
  unsigned long long id = 0;
  check(cudaStreamGetId(stream, &id), "cannot use the stream");
  return {stream, id, std::nullopt};
}

}  // namespace peerheap::exec
