#include "exec/cuda/sequences.hpp"

#include <utility>

namespace peerheap::exec {
namespace {

/// Both kinds fit CUDA's work queues, with two left for the user. Streams that share a queue block each other.
std::size_t side_streams_of_a_kind(int work_queues) {
  return static_cast<std::size_t>(std::clamp((work_queues - 2) / 2, 1, 15));
}

constexpr const char* ordering = "cannot order a send or a receive";

}  // namespace

CudaSequences::CudaSequences(CUcontext context, int work_queues, FirstUses& first_uses)
    : context_(context),
      first_uses_(first_uses),
      side_streams_(make_side_streams(2 * side_streams_of_a_kind(work_queues))),
      eager_(side_streams_of_a_kind(work_queues)) {}

std::shared_ptr<Completion> CudaSequences::add(const TaskSequence& sequence, const StreamState& now,
                                               const std::function<void(cudaStream_t)>& enqueue) {
  const std::scoped_lock lock(mutex_);
  if (now.capture && std::exchange(capture_, now.capture) != now.capture) captured_ = DependencyTracker<End>();
  DependencyTracker<End>& dependencies = now.capture ? captured_ : eager_;
  const auto before = dependencies.before(sequence);
  const auto end = std::make_shared<End>(context_, now.capture);
  const bool async = now.capture ? sequence.placement != Placement::in_stream
                                 : DependencyTracker<End>::is_async(sequence, now.id + 1, before);

  // A graph needs no second stream for a branch: the stream is put back to where it was.
  cudaStream_t stream = now.stream;
  if (async && now.capture) {
    end->branch_from = Frontier::of(stream);
  } else if (async) {
    const bool forks = sequence.placement != Placement::detached;
    const std::size_t index = dependencies.side_stream(sequence, forks ? now.id + 1 : 0, before);
    stream = end->side_stream = side_streams_[index].get();
    first_uses_.forget_if_idle(stream);
    if (forks) {
      check(cudaEventRecord(fork_.get(), now.stream), ordering);
      check(cudaStreamWaitEvent(stream, fork_.get()), ordering);
    }
    dependencies.note_side_stream(index, end);
  } else {
    end->holds = now.id + 1;
  }
  for (const auto& earlier : before) {
    const bool in_order = earlier->holds == now.id + 1 || (stream != nullptr && earlier->side_stream == stream);
    if (in_order) continue;
    check(cudaStreamWaitEvent(stream, earlier->event.get()), ordering);
    ++earlier->followers;
    end->follows_another = true;
  }

  enqueue(stream);
  // Only now, or the event would stand for nothing.
  check(cudaEventRecord(end->event.get(), stream), ordering);
  dependencies.note(sequence, end);
  if (end->branch_from) {
    end->branch_end = Frontier::of(stream);
    end->branch_from->impose(stream);
  }
  return end;
}

bool CudaSequences::idle() {
  const std::scoped_lock lock(mutex_);
  return eager_.forget_passed() == 0;
}

}  // namespace peerheap::exec
