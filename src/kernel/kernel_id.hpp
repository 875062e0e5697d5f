#pragma once

#include <cstddef>

namespace peerheap::kernel {

/// A kernel's code for each executor. They fill it in when the library is loaded.
struct CompiledKernel {
  void (*on_cpu)() = nullptr;  // an exec::HostKernel
  std::size_t on_gpu = 0;      // an index into exec::gpu_kernels()
};

using KernelId = const CompiledKernel*;

template <class Kernel>
inline constinit CompiledKernel compiled{};

}  // namespace peerheap::kernel
