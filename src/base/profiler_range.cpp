#include "base/profiler_range.hpp"

#if defined(PEERHEAP_HAS_CUDA)
#include <nvtx3/nvToolsExt.h>
#endif

namespace peerheap::ops {

#if defined(PEERHEAP_HAS_CUDA)

namespace {

nvtxDomainHandle_t profiler_domain() noexcept {
  static auto* const handle = nvtxDomainCreateA("peerheap");
  return handle;
}

}  // namespace

ProfilerRange::ProfilerRange(const char* name) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  nvtxDomainRangePushEx(profiler_domain(), &attributes);
}

ProfilerRange::~ProfilerRange() { nvtxDomainRangePop(profiler_domain()); }

#else

ProfilerRange::ProfilerRange(const char* /*name*/) noexcept {}
ProfilerRange::~ProfilerRange() = default;

#endif

}  // namespace peerheap::ops
