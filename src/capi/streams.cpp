#include "capi/call.hpp"

namespace peerheap::capi {
namespace {

CpuStream& need_cpu_stream(const Call& call, peerheap_stream stream) {
  CpuStream* on_cpu = cpu_stream_of(stream);
  if (on_cpu == nullptr) call.refuse("stream", "is no CPU stream");
  return *on_cpu;
}

}  // namespace

extern "C" {

peerheap_status peerheap_cpu_stream_create(peerheap_stream* stream) {
  return Call(__func__).give(stream, [] { return handle_of(new CpuStream); });
}

peerheap_status peerheap_cpu_stream_enqueue(peerheap_stream stream, void (*task)(void* user), void* user) {
  const Call call(__func__);
  return call.run(
      [&] { need_cpu_stream(call, stream).enqueue([run = &call.need(task, "task"), user] { run(user); }); });
}

peerheap_status peerheap_cpu_stream_synchronize(peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] { need_cpu_stream(call, stream).synchronize(); });
}

void peerheap_cpu_stream_destroy(peerheap_stream stream) { delete cpu_stream_of(stream); }
}

}  // namespace peerheap::capi
