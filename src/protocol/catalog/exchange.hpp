#pragma once

#include "kernel/registry.hpp"
#include "protocol/exchange/bulk.hpp"
#include "protocol/exchange/push.hpp"
#include "protocol/exchange/splits.hpp"
#include "protocol/exchange/spread.hpp"

namespace peerheap::protocol {

using ExchangeKernels = KernelList<ExchangePush<EvenPattern>, ExchangePush<UnevenPattern>, Exchange,
                                   Spread<EvenPattern>, Spread<UnevenPattern>, ExchangeBySplits>;
PEERHEAP_REGISTER_KERNELS(ExchangeKernels)

}  // namespace peerheap::protocol
