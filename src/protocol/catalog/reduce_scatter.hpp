#pragma once

#include "kernel/registry.hpp"
#include "protocol/reduce_scatter.hpp"

namespace peerheap::protocol {

using ReduceScatterKernels = ForAllTypes<ReduceScatterPush, ReduceScatter>;
PEERHEAP_REGISTER_KERNELS(ReduceScatterKernels)

}  // namespace peerheap::protocol
