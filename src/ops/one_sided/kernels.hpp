#pragma once

#include "kernel/registry.hpp"
#include "ops/one_sided/pad_kernel.hpp"
#include "ops/one_sided/transfer_and_wait.hpp"

namespace peerheap::kernel {

using OneSidedKernels = KernelList<Transfer, WaitSignal, SignalPad, WaitValue<std::uint32_t>, WaitValue<std::uint64_t>>;
PEERHEAP_REGISTER_KERNELS(OneSidedKernels)

}  // namespace peerheap::kernel
