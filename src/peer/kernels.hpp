#pragma once

#include "kernel/registry.hpp"
#include "peer/matrices.hpp"

namespace peerheap::protocol {

using MatrixKernels = Join<KernelList<CopyMatrices<few_copies>, CopyMatrices<many_copies>>, InGeneralForm<SumMatrices>>;
PEERHEAP_REGISTER_KERNELS(MatrixKernels)

}  // namespace peerheap::protocol
