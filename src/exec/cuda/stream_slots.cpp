#include "exec/cuda/stream_slots.hpp"

namespace peerheap::exec {
namespace {

constexpr const char* joining = "cannot order the parts of an operation";

}  // namespace

cudaStream_t CudaStreamSlots::add(const Schedule& schedule, const StreamState& now,
                                  const std::function<void(const Task&, cudaStream_t)>& enqueue) {
  const auto& entries = schedule.entries();
  events_used_ = 0;
  std::array<std::optional<cudaStream_t>, stream_slot_count> streams{now.stream};
  cudaEvent_t fork = nullptr;
  for (const Schedule::Entry& entry : entries) {
    auto& stream = streams.at(static_cast<std::size_t>(entry.stream_slot));
    if (stream) continue;
    if (fork == nullptr) fork = record(now.stream);
    stream = side_stream(entry.stream_slot, now.capture.has_value());
    if (!now.capture) first_uses_.forget_if_idle(*stream);
    check(cudaStreamWaitEvent(*stream, fork), joining);
  }

  std::vector<cudaEvent_t> ends(entries.size());
  cudaStream_t last = now.stream;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    last = streams.at(static_cast<std::size_t>(entries[i].stream_slot)).value_or(nullptr);
    for (const Schedule::Mark mark : entries[i].after) check(cudaStreamWaitEvent(last, ends[mark]), joining);
    enqueue(entries[i].task, last);
    if (entries[i].awaited) ends[i] = record(last);
  }

  if (schedule.join() == Schedule::Join::in_stream) last = now.stream;
  for (const auto& stream : streams) {
    if (stream && *stream != last) check(cudaStreamWaitEvent(last, record(*stream)), joining);
  }
  return last;
}

cudaEvent_t CudaStreamSlots::record(cudaStream_t stream) {
  if (events_used_ == events_.size()) events_.emplace_back();
  cudaEvent_t event = events_[events_used_++].get();
  check(cudaEventRecord(event, stream), joining);
  return event;
}

cudaStream_t CudaStreamSlots::side_stream(StreamSlot stream_slot, bool captured) const {
  return side_streams_[static_cast<std::size_t>(stream_slot) - 1 + (captured ? stream_slot_count - 1 : 0)].get();
}

}  // namespace peerheap::exec
