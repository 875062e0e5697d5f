#pragma once

#include "kernel/registry.hpp"
#include "protocol/all_reduce_one_shot.hpp"
#include "protocol/all_reduce_push.hpp"
#include "protocol/all_reduce_two_shot.hpp"

namespace peerheap::protocol {

using AllReduceKernels = ForAllTypes<AllReducePush, AllReduceOneShot, AllReduceTwoShot, AllReduceTwoShotStaged>;
PEERHEAP_REGISTER_KERNELS(AllReduceKernels)

}  // namespace peerheap::protocol
