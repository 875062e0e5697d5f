#pragma once

#include "kernel/registry.hpp"
#include "runtime/internode/transfer.hpp"

namespace peerheap::kernel {

using InterNodeKernels = KernelList<Prologue, Epilogue>;
PEERHEAP_REGISTER_KERNELS(InterNodeKernels)

}  // namespace peerheap::kernel
