#pragma once

#include "kernel/registry.hpp"
#include "runtime/internode/transfer.hpp"

namespace peerheap::protocol {

using InterNodeKernels = KernelList<Depart, Arrive>;
PEERHEAP_REGISTER_KERNELS(InterNodeKernels)

}  // namespace peerheap::protocol
