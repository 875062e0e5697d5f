#include "peerheap/local.hpp"

#include "capi/call.hpp"
#include "peerheap/nccl.hpp"

namespace peerheap::capi {

extern "C" {

peerheap_status peerheap_copy(peerheap_comm* comm, const void* input, void* output, size_t count, peerheap_dtype dtype,
                              peerheap_stream stream, const peerheap_copy_options* options) {
  const Call call(__func__);
  return call.run([&] {
    copy(call.communicator(comm), array_of(input, count, dtype), array_of(output, count, dtype), stream_of(stream),
         {or_default(options).factor, or_default(options).factor_in_stream});
  });
}

peerheap_status peerheap_current_gpu(int* gpu) {
  return Call(__func__).give(gpu, [] { return current_gpu().value_or(-1); });
}

peerheap_status peerheap_set_current_gpu(int gpu) {
  return Call(__func__).run([&] { set_current_gpu(gpu); });
}

peerheap_status peerheap_machine_fingerprint(uint64_t* fingerprint) {
  return Call(__func__).give(fingerprint, &machine_fingerprint);
}

peerheap_status peerheap_nccl_function(const char* name, void** function) {
  const Call call(__func__);
  return call.give(function, [&] { return nccl_function(&call.need(name, "name")); });
}

peerheap_status peerheap_allocate_block(int gpu, size_t bytes, void** block) {
  return Call(__func__).give(block,
                             [&] { return allocate_block(gpu >= 0 ? std::optional(gpu) : std::nullopt, bytes); });
}

void peerheap_free_block(void* block) { free_block(block); }

peerheap_status peerheap_make_symmetric(peerheap_comm* comm, void* block, size_t bytes) {
  const Call call(__func__);
  return call.run([&] { make_symmetric(call.communicator(comm), block, bytes); });
}

peerheap_status peerheap_make_ordinary(peerheap_comm* comm, void* block) {
  const Call call(__func__);
  return call.run([&] { make_ordinary(call.communicator(comm), block); });
}
}

}  // namespace peerheap::capi
