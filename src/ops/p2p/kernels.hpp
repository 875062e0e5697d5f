#pragma once

#include "kernel/registry.hpp"
#include "ops/p2p/device/buffered.hpp"
#include "ops/p2p/device/eager.hpp"

namespace peerheap::kernel {

using P2pKernels = KernelList<p2p::ProgressKernel, p2p::EagerKernel, p2p::BufferedKernel>;
PEERHEAP_REGISTER_KERNELS(P2pKernels)

}  // namespace peerheap::kernel
