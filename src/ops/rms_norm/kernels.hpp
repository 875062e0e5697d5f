#pragma once

#include "kernel/registry.hpp"
#include "ops/rms_norm/norm.hpp"
#include "ops/rms_norm/push.hpp"

namespace peerheap::kernel {

template <class T>
using Norms =
    std::conditional_t<is_model_type(data_type_of<T>),
                       KernelList<RmsNorm<T, RowAlignment::whole>, RmsNorm<T, RowAlignment::any>>, KernelList<>>;

using RmsNormKernels = Join<ForModelTypes<AllReduceRmsNormPush>, ForEachType<Norms>::Kernels>;
PEERHEAP_REGISTER_KERNELS(RmsNormKernels)

}  // namespace peerheap::kernel
