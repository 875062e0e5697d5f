#pragma once

#include "protocol/catalog.hpp"
#include "protocol/crossing.hpp"

namespace peerheap::protocol {

using InterNodeKernels = KernelList<Depart, Arrive>;
PEERHEAP_REGISTER_KERNELS(InterNodeKernels)

}  // namespace peerheap::protocol
