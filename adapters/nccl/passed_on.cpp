// The calls that only NVIDIA's library can serve. They are refused for a communicator or a window of ours.
#include "entry.hpp"

namespace peerheap_nccl {
namespace {

template <class... Arguments>
Result on_real_window(const char* function, Window window, Arguments... arguments) {
  return guarded([&] {
    if (is_ours(window)) throw Error(Result::invalid_usage, only_real(function));
    return call_real(function, window, arguments...);
  });
}

}  // namespace

extern "C" {

Result ncclCommSuspend(Handle comm, int flags) { return entry<ncclCommSuspend>(__func__, comm, flags).needs_real(); }

Result ncclCommResume(Handle comm) { return entry<ncclCommResume>(__func__, comm).needs_real(); }

Result ncclCommMemStats(Handle comm, int which, std::uint64_t* value) {
  return entry<ncclCommMemStats>(__func__, comm, which, value).needs_real();
}

Result ncclPutSignal(const void* data, std::size_t count, int type, int peer, Window window, std::size_t offset,
                     int signal, int context, unsigned flags, Handle comm, Stream stream) {
  return entry<ncclPutSignal>(__func__, data, count, type, peer, window, offset, signal, context, flags, comm, stream)
      .needs_real();
}

Result ncclSignal(int peer, int signal, int context, unsigned flags, Handle comm, Stream stream) {
  return entry<ncclSignal>(__func__, peer, signal, context, flags, comm, stream).needs_real();
}

Result ncclWaitSignal(int count, void* signals, Handle comm, Stream stream) {
  return entry<ncclWaitSignal>(__func__, count, signals, comm, stream).needs_real();
}

Result ncclCommQueryProperties(Handle comm, void* properties) {
  return entry<ncclCommQueryProperties>(__func__, comm, properties).needs_real();
}

Result ncclDevCommCreate(Handle comm, const void* requirements, void* made) {
  return entry<ncclDevCommCreate>(__func__, comm, requirements, made).needs_real();
}

Result ncclDevCommDestroy(Handle comm, const void* made) {
  return entry<ncclDevCommDestroy>(__func__, comm, made).needs_real();
}

Result ncclGetLsaDevicePointer(Window window, std::size_t offset, int rank, void** pointer) {
  return on_real_window(__func__, window, offset, rank, pointer);
}

Result ncclGetPeerDevicePointer(Window window, std::size_t offset, int peer, void** pointer) {
  return on_real_window(__func__, window, offset, peer, pointer);
}

Result ncclGetLsaMultimemDevicePointer(Window window, std::size_t offset, void** pointer) {
  return on_real_window(__func__, window, offset, pointer);
}

Result ncclGetMultimemDeviceLeInfo(Window window, std::size_t offset, void* id, std::size_t* place) {
  return on_real_window(__func__, window, offset, id, place);
}

Result ncclGetPeerDeviceLeInfo(Window window, std::size_t offset, int peer, void* id, std::size_t* place) {
  return on_real_window(__func__, window, offset, peer, id, place);
}

/// It is about network connections, and peerheap has none.
Result ncclSetEncryption(const void* config) {
  return guarded([&] { return call_real("ncclSetEncryption", config); });
}
}

}  // namespace peerheap_nccl
