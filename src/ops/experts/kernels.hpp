#pragma once

#include "kernel/registry.hpp"
#include "ops/experts/combine.hpp"
#include "ops/experts/dispatch.hpp"

namespace peerheap::kernel {

template <class T>
using ExpertKernelsOf = std::conditional_t<is_model_type(data_type_of<T>),
                                           KernelList<experts::Dispatch<T, true>, experts::Dispatch<T, false>,
                                                      experts::Combine<T, true>, experts::Combine<T, false>>,
                                           KernelList<>>;

using ExpertKernels = ForEachType<ExpertKernelsOf>::Kernels;
PEERHEAP_REGISTER_KERNELS(ExpertKernels)

}  // namespace peerheap::kernel
