#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace peerheap::support {

inline void check_cuda(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(result));
}

}  // namespace peerheap::support
