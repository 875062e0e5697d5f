#pragma once

#include "kernel/registry.hpp"
#include "ops/halo/device/exchange.hpp"
#include "ops/halo/device/pack.hpp"
#include "ops/halo/device/reverse.hpp"

namespace peerheap::kernel {

/// A short exchange is faster in a kernel that has only one way to move a narrow box.
template <template <Wire, class> class... Kernel>
using ForWiresAndUnits = KernelList<Kernel<Wire::packets, Item>..., Kernel<Wire::packets, std::uint64_t>...,
                                    Kernel<Wire::packets, std::uint32_t>..., Kernel<Wire::packets, std::uint16_t>...,
                                    Kernel<Wire::packets, AnyUnit>..., Kernel<Wire::payload, AnyUnit>...>;

using HaloKernels = Join<KernelList<HaloPack<Direction::forward>, HaloPack<Direction::reverse>,
                                    HaloReverse<Wire::packets>, HaloReverse<Wire::payload>>,
                         ForWiresAndUnits<HaloBegin, HaloExchange>>;
PEERHEAP_REGISTER_KERNELS(HaloKernels)

}  // namespace peerheap::kernel
