#pragma once

namespace peerheap::ops {

/// Names a call in a profiler, as an NVTX range in the domain "peerheap". Without a profiler it tests two pointers.
/// It is not inline, since the Python binding makes ranges too and is built without NVTX.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name) noexcept;
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();
};

}  // namespace peerheap::ops
