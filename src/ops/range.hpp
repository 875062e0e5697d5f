#pragma once

#if defined(PEERHEAP_HAS_NVTX)
#include <nvtx3/nvToolsExt.h>
#endif

namespace peerheap::ops {

/// Names a call in a profiler, as an NVTX range in the domain "peerheap". Without a profiler it tests two pointers.
class ProfilerRange {
 public:
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;

#if defined(PEERHEAP_HAS_NVTX)
  explicit ProfilerRange(const char* name) noexcept {
    nvtxEventAttributes_t attributes{};
    attributes.version = NVTX_VERSION;
    attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
    attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
    attributes.message.ascii = name;
    nvtxDomainRangePushEx(domain(), &attributes);
  }

  ~ProfilerRange() { nvtxDomainRangePop(domain()); }

 private:
  static nvtxDomainHandle_t domain() noexcept {
    static auto* const handle = nvtxDomainCreateA("peerheap");
    return handle;
  }
#else
  explicit ProfilerRange(const char* /*name*/) noexcept {}
  ~ProfilerRange() = default;
#endif
};

}  // namespace peerheap::ops
