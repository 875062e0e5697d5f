#pragma once

#include "kernel/registry.hpp"
#include "protocol/one_sided.hpp"
#include "protocol/signal_pad.hpp"

namespace peerheap::protocol {

using OneSidedKernels = KernelList<Transfer, WaitSignal, SignalPad, WaitValue<std::uint32_t>, WaitValue<std::uint64_t>>;
PEERHEAP_REGISTER_KERNELS(OneSidedKernels)

}  // namespace peerheap::protocol
