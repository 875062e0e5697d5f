#pragma once

#include <cstddef>

#include "exec/host/lane_group.hpp"
#include "protocol/kernel.hpp"

namespace peerheap::exec {

using HostKernel = void (*)(const LaneGroup& group, protocol::Grid grid, const void* args);

HostKernel host_kernel(std::size_t id);

}  // namespace peerheap::exec
