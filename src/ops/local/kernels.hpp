#pragma once

#include "kernel/registry.hpp"
#include "ops/local/scaled_copy.hpp"

namespace peerheap::kernel {

using LocalKernels = KernelList<ScaledCopy>;
PEERHEAP_REGISTER_KERNELS(LocalKernels)

}  // namespace peerheap::kernel
