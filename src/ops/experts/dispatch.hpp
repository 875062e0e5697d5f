// Dispatch. round.hpp has the protocol.
//
// A sender numbers its choices within each expert, and tells each owner how many its experts get. From all senders'
// counts the owner works out where each sender's rows of each expert start. So the order of the rows does not depend on
// timing, and no message goes back. A token crosses to a rank once, and the receiver copies it to each of its rows.
//
// A control area holds the flag, whose number is the sender's tokens; a Record for each choice; and the counts.
#pragma once

#include "ops/experts/token_receiver.hpp"
#include "ops/experts/token_sender.hpp"

namespace peerheap::kernel::experts {

template <class T, bool whole>
struct Dispatch {
  using Args = experts::Args;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    auto& state = group.template shared<DispatchState>();
    const Share share = Share::of(args.tokens, args.hidden, grid);
    for (auto expert = static_cast<std::uint32_t>(group.lane()); expert < args.experts;
         expert += static_cast<unsigned>(group.size())) {
      state.before[expert] = state.counts[expert] = 0;
      state.owner[expert] = static_cast<std::uint8_t>(args.owners.of(expert));
    }
    state.peers.find_slots(lanes_of(group), grid, args, Kind::dispatch);
    group.sync();

    wait_for_stream();
    Step step(group, grid, args.collective);
    const Round<G> round(step, args, state.peers, Kind::dispatch);
    const TokenSender<T, whole, G> sender(round, state, share);
    const TokenReceiver<T, whole, G> receiver(round, state);
    if (args.sends) sender.read_routing();
    round.choose_half();
    if (args.receives) step.post_call();
    round.run(
        args.chunks(share), [&](std::uint32_t chunk) { sender.send(chunk); },
        [&](std::uint32_t chunk) { return receiver.receive(chunk); });
    if (round.finish()) receiver.report_no_rows();
  }
};

}  // namespace peerheap::kernel::experts
