#pragma once

#include "kernel/registry.hpp"
#include "ops/all_reduce/direct.hpp"
#include "ops/all_reduce/one_shot.hpp"
#include "ops/all_reduce/push.hpp"
#include "ops/all_reduce/ring.hpp"
#include "ops/all_reduce/two_shot.hpp"

namespace peerheap::kernel {

/// Each hop of a ring adds two terms, however many ranks there are.
template <class T>
using RingOfSums = std::conditional_t<is_model_type(data_type_of<T>),
                                      KernelList<AllReduceRing<Reduction<T, Specialization::sum_of_2>>>, KernelList<>>;

using AllReduceKernels = Join<ForAllTypes<AllReducePush, AllReduceOneShot, AllReduceTwoShot, AllReduceDirect>,
                              Unspecialized<AllReduceRing>, ForEachType<RingOfSums>::Kernels>;
PEERHEAP_REGISTER_KERNELS(AllReduceKernels)

}  // namespace peerheap::kernel
