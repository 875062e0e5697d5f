#pragma once

#include "protocol/barrier.hpp"
#include "protocol/catalog.hpp"
#include "protocol/exchange/bulk.hpp"
#include "protocol/exchange/push.hpp"
#include "protocol/exchange/splits.hpp"
#include "protocol/exchange/spread.hpp"
#include "protocol/local.hpp"
#include "protocol/matrices.hpp"
#include "protocol/one_sided.hpp"
#include "protocol/signal_pad.hpp"

namespace peerheap::protocol {

using CopyingKernels =
    Catalog<Family::copying,
            Join<std::tuple<Transfer, WaitSignal, SignalPad, WaitValue<std::uint32_t>, WaitValue<std::uint64_t>,
                            Barrier, ExchangePush<EvenPattern>, ExchangePush<UnevenPattern>, Exchange,
                            Spread<EvenPattern>, Spread<UnevenPattern>, ExchangeBySplits, CopySlabs, Poison,
                            CopyMatrices<few_copies>, CopyMatrices<many_copies>>,
                 InGeneralForm<SumMatrices, Float16, BFloat16, float, double, std::int32_t, std::int64_t>>>;

}  // namespace peerheap::protocol
