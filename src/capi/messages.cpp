#include "peerheap/messages.hpp"

#include <memory>

#include "capi/call.hpp"

namespace peerheap::capi {
namespace {

static_assert(PEERHEAP_ANY_SOURCE == any_source);

/// The handle comes first, so that a call which fails has posted nothing.
template <class Post>
peerheap_status give_request(const Call& call, peerheap_request** request, const Post& post) {
  return call.give(request, [&] {
    auto handle = std::make_unique<peerheap_request>();
    handle->request = post();
    return handle.release();
  });
}

Message message_of(const Call& call, const peerheap_message& it) {
  const ArrayRef data = array_of(it.data, it.count, it.dtype);
  if (it.direction == PEERHEAP_RECV) return Recv{data, it.peer, it.tag, {it.up_to, it.length, it.copy_engine}};
  if (it.direction != PEERHEAP_SEND) call.refuse("a message's direction", "is neither PEERHEAP_SEND nor PEERHEAP_RECV");
  if (it.up_to || it.length != nullptr) call.refuse("a send", "has up_to or length, which are for receives");
  return Send{data, it.peer, it.tag, {it.copy_engine}};
}

}  // namespace

extern "C" {

peerheap_status peerheap_connect(peerheap_comm* comm, int peer) {
  const Call call(__func__);
  return call.run([&] { connect(call.communicator(comm), peer); });
}

peerheap_status peerheap_send(peerheap_comm* comm, const void* data, size_t count, peerheap_dtype dtype, int peer,
                              int tag, peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] { send(call.communicator(comm), array_of(data, count, dtype), peer, tag, stream_of(stream)); });
}

peerheap_status peerheap_recv(peerheap_comm* comm, void* data, size_t count, peerheap_dtype dtype, int peer, int tag,
                              peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] { recv(call.communicator(comm), array_of(data, count, dtype), peer, tag, stream_of(stream)); });
}

peerheap_status peerheap_isend(peerheap_comm* comm, const void* data, size_t count, peerheap_dtype dtype, int peer,
                               int tag, peerheap_stream stream, peerheap_request** request) {
  const Call call(__func__);
  return give_request(call, request, [&] {
    return isend(call.communicator(comm), array_of(data, count, dtype), peer, tag, stream_of(stream));
  });
}

peerheap_status peerheap_irecv(peerheap_comm* comm, void* data, size_t count, peerheap_dtype dtype, int peer, int tag,
                               peerheap_stream stream, peerheap_request** request) {
  const Call call(__func__);
  return give_request(call, request, [&] {
    return irecv(call.communicator(comm), array_of(data, count, dtype), peer, tag, stream_of(stream));
  });
}

peerheap_status peerheap_batch(peerheap_comm* comm, const peerheap_message* messages, size_t count,
                               peerheap_stream stream, peerheap_request** request) {
  const Call call(__func__);
  return give_request(call, request, [&] {
    std::vector<Message> all;
    all.reserve(count);
    for (const peerheap_message& message : call.need(messages, count, "messages"))
      all.push_back(message_of(call, message));
    return batch(call.communicator(comm), all, stream_of(stream));
  });
}

peerheap_status peerheap_request_wait(const peerheap_request* request, peerheap_stream stream) {
  const Call call(__func__);
  return call.run([&] { call.need(request, "request").request.wait(stream_of(stream)); });
}

peerheap_status peerheap_request_done(const peerheap_request* request, bool* done) {
  const Call call(__func__);
  return call.give(done, [&] { return call.need(request, "request").request.done(); });
}

peerheap_status peerheap_request_length(const peerheap_request* request, size_t index, size_t* length) {
  const Call call(__func__);
  return call.give(length, [&] { return call.need(request, "request").request.length(index); });
}

peerheap_status peerheap_request_source(const peerheap_request* request, size_t index, int* source) {
  const Call call(__func__);
  return call.give(source, [&] { return call.need(request, "request").request.source(index); });
}

void peerheap_request_destroy(peerheap_request* request) { delete request; }
}

}  // namespace peerheap::capi
