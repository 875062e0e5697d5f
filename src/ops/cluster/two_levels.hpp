// Collectives between machines: peerheap's own within each, and NCCL's sends and receives between them.
//
// Every byte belongs to one rank, which has a gateway on each machine (Roster::gateway). A reduction goes first to the
// gateways, within each machine, and then from them to the owner, which combines the machines in order. A gather goes
// the other way. So a byte crosses the network once for each machine that gives or needs it, and has one value on all
// ranks. The other collectives are made of those two. A small all-reduce saves the gather: every rank owns all of it.
//
// A collective opens with a roll call, whose shape does not depend on the call: each rank swaps tickets with its
// gateways and with those whose gateway it is, and then meets its own machine. So all know that all made the same call
// before NCCL is given a size that a peer could disagree with.
#pragma once

#include "ops/collective_call.hpp"
#include "protocol/exchange/pattern.hpp"

namespace peerheap::ops::across {

/// The call's description must be complete. Each launches, unless the call is being recorded.
Choice all_reduce(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks);
Choice reduce(CollectiveCall& call, const Checked& input, const Checked& output, int root, int max_blocks);
Choice reduce_scatter(CollectiveCall& call, const Checked& input, const Checked& output, const protocol::Shards& shards,
                      int max_blocks);
Choice all_gather(CollectiveCall& call, const Checked& input, const Checked& output, const protocol::Shards& shards,
                  int max_blocks);
Choice broadcast(CollectiveCall& call, const Checked& data, int root, int max_blocks);
Choice all_to_all(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks);
void barrier(CollectiveCall& call);

}  // namespace peerheap::ops::across
