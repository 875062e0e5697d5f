#pragma once

#include <optional>
#include <vector>

#include "exec/cuda/driver.hpp"
#include "exec/task_sequence.hpp"

namespace peerheap::exec {

/// The nodes that a stream's next captured work will depend on.
struct Frontier {
  std::vector<cudaGraphNode_t> nodes;
  std::vector<cudaGraphEdgeData> edges;

  static Frontier of(cudaStream_t stream);
  void impose(cudaStream_t stream);
};

/// The end of work that runs beside a stream.
class CudaCompletion final : public Completion {
 public:
  CudaCompletion(CUcontext context, std::optional<unsigned long long> capture) : context_(context), capture_(capture) {}

  [[nodiscard]] bool passed() const override { return capture_ || event.passed(); }
  [[nodiscard]] bool captured() const override { return capture_.has_value(); }
  void hold(const char* operation, StreamRef stream) override;
  [[nodiscard]] bool is_plain_branch() const override { return branch_from && !follows_another; }
  [[nodiscard]] bool was_last_in(StreamRef stream, int allowed) const override;

  Event event;
  cudaStream_t side_stream = nullptr;

  /// For work that was captured on the stream itself, which was then put back.
  std::optional<Frontier> branch_from;
  Frontier branch_end;
  bool follows_another = false;  // on another stream
  std::atomic<int> followers = 0;

 private:
  CUcontext context_;
  std::optional<unsigned long long> capture_;
};

}  // namespace peerheap::exec
