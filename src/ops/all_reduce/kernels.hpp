#pragma once

#include "kernel/registry.hpp"
#include "ops/all_reduce/one_shot.hpp"
#include "ops/all_reduce/push.hpp"
#include "ops/all_reduce/ring.hpp"
#include "ops/all_reduce/two_shot.hpp"

namespace peerheap::kernel {

using AllReduceKernels = Join<ForAllTypes<AllReducePush, AllReduceOneShot, AllReduceTwoShot, AllReduceTwoShotStaged>,
                              Unspecialized<AllReduceRing>>;
PEERHEAP_REGISTER_KERNELS(AllReduceKernels)

}  // namespace peerheap::kernel
