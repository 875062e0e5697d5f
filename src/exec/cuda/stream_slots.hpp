#pragma once

#include <array>
#include <deque>
#include <functional>

#include "exec/cuda/first_uses.hpp"
#include "exec/schedule.hpp"

namespace peerheap::exec {

/// Puts schedules on CUDA streams, one at a time. The GPU must be current.
class CudaStreamSlots {
 public:
  explicit CudaStreamSlots(FirstUses& first_uses) : first_uses_(first_uses) {}

  /// Returns the stream on which all of the schedule is over.
  cudaStream_t add(const Schedule& schedule, const StreamState& now,
                   const std::function<void(const Task&, cudaStream_t)>& enqueue);

 private:
  cudaEvent_t record(cudaStream_t stream);
  [[nodiscard]] cudaStream_t side_stream(StreamSlot stream_slot, bool captured) const;

  FirstUses& first_uses_;
  // A graph has streams of its own, since these may still be running eager work that another thread follows.
  std::vector<OwnedStream> side_streams_ = make_side_streams(2 * (stream_slot_count - 1));
  std::deque<Event> events_;  // a wait keeps what its event stood for, so each schedule can use them all again
  std::size_t events_used_ = 0;
};

}  // namespace peerheap::exec
