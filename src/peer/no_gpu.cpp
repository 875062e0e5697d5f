// The answer of a build that was made without CUDA.
#include "exec/cuda/gpu.hpp"
#include "peer/driver.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::peer {

std::unique_ptr<Driver> make_cuda_driver() { throw InvalidArgument("there is no GPU: " + exec::why_no_gpu()); }

}  // namespace peerheap::peer
