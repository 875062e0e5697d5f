// GPU resources are not freed where they are dropped.
//
// Kernels may still be using them, and the calls that free them are not safe in a destructor: cudaFree and
// cudaHostUnregister wait for every kernel on the GPU and meanwhile hold up all other threads' launches, which
// deadlocks if one of those kernels waits for such a launch. So dropped resources go on a list, and `free_deferred`
// empties it from set-up calls and `close`, at a moment when the GPUs are idle.
#pragma once

#include <cstddef>
#include <memory>

namespace peerheap::exec {

/// The same memory, with an owner that retires it.
std::shared_ptr<std::byte> defer_free_when_dropped(int gpu, std::shared_ptr<std::byte> memory);

}  // namespace peerheap::exec
