#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "exec/cuda/driver.hpp"
#include "peerheap/stream.hpp"

namespace peerheap::exec {

using OwnedStream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

/// With `high`, its kernels get the next multiprocessors that fall free.
enum class StreamPriority : std::uint8_t { normal, high };

/// When more streams exist than ever before, this can wait for all running kernels, one of which may be waiting for the
/// caller's next launch. So a communicator makes its streams at its start. They take no work queue until they are used.
OwnedStream make_stream(StreamPriority priority = StreamPriority::normal);
std::vector<OwnedStream> make_side_streams(std::size_t count);

/// A stream for one job at a time. It is replaced after each, which frees its work queue and adds none to the streams.
class SpareStream {
 public:
  /// Waits for what `work` has queued. The GPU must be current.
  void run(const std::function<void(cudaStream_t)>& work);

 private:
  std::mutex mutex_;
  OwnedStream spare_ = make_stream();
};

/// Throws InvalidArgument for a CpuStream, or a stream of another GPU than that of `context`, which must be current.
cudaStream_t unwrap(const char* operation, StreamRef stream, CUcontext context);

/// Which capture of a graph the stream is in, if any.
std::optional<unsigned long long> capture_in(cudaStream_t stream);

/// A stream at the moment of a launch.
struct StreamState {
  cudaStream_t stream;
  unsigned long long id;  // handles are reused, and one of them stands for a different stream on each thread
  std::optional<unsigned long long> capture;

  static StreamState of(cudaStream_t stream);
};

}  // namespace peerheap::exec
