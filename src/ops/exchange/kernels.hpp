#pragma once

#include "kernel/registry.hpp"
#include "ops/exchange/bulk.hpp"
#include "ops/exchange/fan_out.hpp"
#include "ops/exchange/pipelined.hpp"
#include "ops/exchange/push.hpp"
#include "ops/exchange/splits.hpp"

namespace peerheap::kernel {

using ExchangeKernels =
    KernelList<ExchangePush<EvenPattern>, ExchangePush<UnevenPattern>, Exchange, FanOut<EvenPattern>,
               FanOut<UnevenPattern>, ExchangeBySplits, PipelinedExchange<EvenPattern>,
               PipelinedExchange<UnevenPattern>, PipelinedBroadcast>;
PEERHEAP_REGISTER_KERNELS(ExchangeKernels)

}  // namespace peerheap::kernel
