#include "exec/cuda/completion.hpp"

#include "base/text.hpp"
#include "exec/cuda/streams.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {
namespace {

#if CUDART_VERSION >= 13000
constexpr auto get_frontier = &cudaStreamGetCaptureInfo;
constexpr auto set_frontier = &cudaStreamUpdateCaptureDependencies;
#else
constexpr auto get_frontier = &cudaStreamGetCaptureInfo_v3;
constexpr auto set_frontier = &cudaStreamUpdateCaptureDependencies_v2;
#endif

}  // namespace

Frontier Frontier::of(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  check(get_frontier(stream, &status, nullptr, nullptr, &nodes, &edges, &count), "cannot capture a request");
  Frontier frontier{{nodes, nodes + count}, std::vector<cudaGraphEdgeData>(count)};
  if (edges != nullptr) frontier.edges.assign(edges, edges + count);
  return frontier;
}

void Frontier::impose(cudaStream_t stream) {
  check(set_frontier(stream, nodes.data(), edges.data(), nodes.size(), cudaStreamSetCaptureDependencies),
        "cannot capture a request");
}

void CudaCompletion::hold(const char* operation, StreamRef stream) {
  const GpuScope scope(context_);
  const StreamState now = StreamState::of(unwrap(operation, stream, context_));
  if (now.capture != capture_) {
    throw InvalidArgument(text(operation, ": a graph must capture both a request and its wait, or neither"), -1,
                          operation);
  }
  if (holds == now.id + 1) return;
  // A graph whose stream has done nothing meanwhile stays a plain line, which CUDA runs over a microsecond faster.
  if (branch_from && Frontier::of(now.stream).nodes == branch_from->nodes) {
    branch_end.impose(now.stream);
  } else {
    check(cudaStreamWaitEvent(now.stream, event.get()), operation);
  }
  holds = now.id + 1;
}

bool CudaCompletion::was_last_in(StreamRef stream, int allowed) const {
  const GpuScope scope(context_);
  return branch_from && followers <= allowed && StreamState::of(stream.cuda()).capture == capture_ &&
         Frontier::of(stream.cuda()).nodes == branch_from->nodes;
}

}  // namespace peerheap::exec
