#pragma once

#include "kernel/registry.hpp"
#include "peer/matrices.hpp"

namespace peerheap::kernel {

using MatrixKernels = Join<KernelList<CopyMatrices<few_copies>, CopyMatrices<many_copies>>, ForBasicTypes<SumMatrices>>;
PEERHEAP_REGISTER_KERNELS(MatrixKernels)

}  // namespace peerheap::kernel
