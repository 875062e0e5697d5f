// The answers of a build that was made without CUDA.
#include "exec/cuda/gpu.hpp"
#include "memory/backend.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::memory {

std::unique_ptr<Backend> make_pinned_backend(int /*gpu*/) { throw Error(exec::why_no_gpu()); }
std::unique_ptr<Backend> make_cuda_backend(int /*gpu*/) { throw Error(exec::why_no_gpu()); }

}  // namespace peerheap::memory
