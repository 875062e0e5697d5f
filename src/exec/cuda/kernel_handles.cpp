#include "exec/cuda/kernel_handles.hpp"

#include <vector>

namespace peerheap::exec {
namespace {

std::vector<const void*>& kernel_handles() {
  static auto* const handles = new std::vector<const void*>;  // other threads may outlive static objects
  return *handles;
}

}  // namespace

std::span<const void* const> gpu_kernels() { return kernel_handles(); }

std::size_t add_gpu_kernel(const void* handle) {
  kernel_handles().push_back(handle);
  return kernel_handles().size() - 1;
}

}  // namespace peerheap::exec
