// Messages between machines, as one group of NCCL's sends and receives.
//
// NCCL runs a group's transfers with one peer in rounds, a send and a receive in each. A call header that travelled
// apart from its message would put the data into a second round, and a call that sends x and receives what the peer
// makes of x would deadlock. So each message is copied behind its call header, and the two are one transfer.
#pragma once

#include <span>

#include "ops/common/invocation.hpp"
#include "ops/p2p/messenger.hpp"

namespace peerheap::ops {

struct InterNodeMessage : p2p::Descriptor {
  int rank;  // of the peer, since a descriptor has room only for a local rank
};

std::shared_ptr<exec::Completion> post_inter_node(const Invocation& call, std::span<const InterNodeMessage> messages,
                                                  Flow flow);

/// Stands for both.
std::shared_ptr<exec::Completion> both(std::shared_ptr<exec::Completion> first,
                                       std::shared_ptr<exec::Completion> second);

}  // namespace peerheap::ops
