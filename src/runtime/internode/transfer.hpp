// The two kernels around a group of NCCL's sends and receives between machines. They give it what NCCL lacks.
//
// Tickets. `Depart` writes a ticket for each peer, which NCCL carries with the data, and `Arrive` checks those that
// have come. A ticket has the sender's call, and says whether the sender has failed: a GPU cannot leave out a send, so
// what a failed rank sends must be disowned. Its stamp counts the pair's tickets, which tells it from what was there
// before.
//
// The deadline. The gate counts passages, and is odd between the two kernels. The host's watchdog times that, in graphs
// too. When it gives up, or NCCL reports an error, it writes a verdict and then stops NCCL's kernel, and `Arrive` works
// out from the tickets whom to name. A gate and its stamps have one crossing at a time, by the order of streams.
#pragma once

#include "kernel/layout_code.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::protocol {

struct alignas(64) Ticket {
  PackedCall call;
  Word stamp;
  Word failed;
};

/// In host memory.
struct Gate {
  Word passages;
  Word verdict;  // a Reason
};

/// In the rank's private memory.
struct Stamps {
  Word sent[rank_limit];
  Word received[rank_limit];
};

inline constexpr std::uint32_t leg_limit = 64;

/// What a crossing has to do with one peer, or one message.
struct Leg {
  PackedCall call;
  Ticket* out;  // either may be null
  Ticket* in;
  std::uint8_t peer;
  std::uint8_t earlier = 0;  // how many legs before it have the same peer and direction
  bool last = true;          // of those
};

struct CrossingArgs {
  Handle comm;
  Gate* gate;
  Stamps* stamps;
  const Progress* progress;  // null for messages
  std::uint32_t count;
  Leg legs[leg_limit];

  template <Group G, class Function>
  PEERHEAP_HOST_DEVICE void for_own_legs(const G& group, Function function) const {
    PEERHEAP_NO_UNROLL
    for (auto i = static_cast<std::uint32_t>(group.lane()); i < count; i += static_cast<std::uint32_t>(group.size()))
      function(legs[i]);
  }

  /// Unlike a count, it is no value that data is likely to have.
  [[nodiscard]] PEERHEAP_HOST_DEVICE static Word stamp(Word count) { return (count + 1) * 0x9E3779B97F4A7C15; }

  PEERHEAP_HOST_DEVICE void pass_gate() const {
    store<Order::synchronizing>(&gate->passages, load<Order::relaxed>(&gate->passages) + 1);
  }
};

struct Depart {
  using Args = CrossingArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid /*grid*/, const Args& args) {
    wait_for_stream();
    const Word failed = has_failed(args.comm) ? 1 : 0;
    args.for_own_legs(group, [&](const Leg& leg) {
      if (leg.out != nullptr) *leg.out = {leg.call, Args::stamp(args.stamps->sent[leg.peer] + leg.earlier), failed};
      if (leg.in != nullptr) leg.in->stamp = 0;
    });
    if (group.lane() == 0) args.pass_gate();
  }
};

struct Arrive {
  using Args = CrossingArgs;
  using Reason = device::detail::Reason;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid /*grid*/, const Args& args) {
    wait_for_stream();
    const auto verdict = static_cast<Reason>(load<Order::synchronizing>(&args.gate->verdict));
    // The first report counts, so the most telling causes go first.
    args.for_own_legs(group, [&](const Leg& leg) {
      if (has_come(args, leg) && !agrees(leg)) blame(args, leg, Reason::far_mismatch);
    });
    group.sync();
    args.for_own_legs(group, [&](const Leg& leg) {
      if (leg.in == nullptr) return;
      if (!has_come(args, leg)) return blame(args, leg, verdict != Reason::none ? verdict : Reason::far_loss);
      if (leg.in->failed != 0) blame(args, leg, Reason::far_failure);
    });
    group.sync();
    if (verdict != Reason::none && group.lane() == 0) blame(args, args.legs[0], verdict);
    group.sync();
    args.for_own_legs(group, [&](const Leg& leg) {
      if (leg.last && leg.out != nullptr) args.stamps->sent[leg.peer] += leg.earlier + 1U;
      if (leg.last && leg.in != nullptr) args.stamps->received[leg.peer] += leg.earlier + 1U;
    });
    if (group.lane() == 0) args.pass_gate();
  }

 private:
  PEERHEAP_HOST_DEVICE static bool has_come(const Args& args, const Leg& leg) {
    return leg.in != nullptr && leg.in->stamp == Args::stamp(args.stamps->received[leg.peer] + leg.earlier);
  }

  /// A receive's ticket is that of a send.
  PEERHEAP_HOST_DEVICE static bool agrees(const Leg& leg) {
    constexpr Word send_or_recv = static_cast<Word>(Operation::send) ^ static_cast<Word>(Operation::recv);
    PackedCall expected = leg.call;
    expected.word[0] ^= leg.out == nullptr ? send_or_recv : 0;
    return calls_match(expected, leg.in->call);
  }

  PEERHEAP_COLD static void blame(const Args& args, const Leg& leg, Reason reason) {
    const Word before = args.progress != nullptr
                            ? load<Order::relaxed>(&args.progress->step_and_sequence[0]).second
                            : (leg.out != nullptr ? args.stamps->sent : args.stamps->received)[leg.peer] + leg.earlier;
    report(args.comm,
           {reason, leg.peer, before + 1, leg.call, reason == Reason::far_mismatch ? leg.in->call : PackedCall{}});
  }
};

}  // namespace peerheap::protocol
