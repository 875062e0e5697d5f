#pragma once

#include "exec/host/lane_group.hpp"
#include "kernel/kernel.hpp"
#include "kernel/kernel_id.hpp"

namespace peerheap::exec {

using HostKernel = void (*)(const LaneGroup& group, kernel::Grid grid, const void* args);

inline HostKernel host_kernel(kernel::KernelId id) { return reinterpret_cast<HostKernel>(id->on_cpu); }

}  // namespace peerheap::exec
