#pragma once

#include <span>

#include "base/os/wait.hpp"
#include "ops/one_sided/pad_kernel.hpp"
#include "peerheap/communicator.hpp"

namespace peerheap::ops {

/// Enqueues one of PyTorch's signals on this rank's symmetric `pad`. A `timeout` of 0 is the communicator's.
void signal_pad(Communicator& comm, kernel::PadAction action, std::span<std::uint32_t> pad, int peer, int channel,
                os::Duration timeout, StreamRef stream);

}  // namespace peerheap::ops
