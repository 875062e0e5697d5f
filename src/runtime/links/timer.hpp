// Times the links between a communicator's ranks with the loads, stores and flags that its collectives use.
// It is a step of its own, and its data is whatever the staging area holds.
#pragma once

#include "kernel/pipeline.hpp"
#include "kernel/subgroups.hpp"

namespace peerheap::kernel {

struct LinkTimer {
  enum class Traffic : std::uint8_t {
    flags,  // with no release
    to_all,
    to_next
  };

  struct Args {
    Collective collective;
    Traffic traffic;
    Pipeline pipeline;
    Word* nanoseconds;  // for each block
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    Step step(group, grid, args.collective);
    Flags flags(step);
    step.post_call();
    step.check_calls();
    flags.arrive();  // so that no rank's late start is timed
    flags.meet();
    const std::uint64_t start = device::detail::nanoseconds();
    args.traffic == Traffic::flags ? signal(flags, args.pipeline.chunks) : send(step, flags, args);
    if (step.sync() && group.lane() == 0)
      store<Order::synchronizing>(&args.nanoseconds[grid.block], device::detail::nanoseconds() - start);
    step.finish();
  }

 private:
  template <Group G>
  PEERHEAP_HOST_DEVICE static void signal(Flags<G>& flags, std::uint32_t rounds) {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t round = 0; round < rounds; ++round) {
      flags.template arrive<Order::relaxed>();
      if (!flags.template meet<Order::relaxed>()) return;
    }
  }

  /// The receivers read what comes, since that is half of the cost where the memory is not their own.
  template <Group G>
  PEERHEAP_HOST_DEVICE static void send(Step<G>& step, Flags<G>& flags, const Args& args) {
    const Workspace& workspace = step.workspace();
    const Pipeline& pipeline = args.pipeline;
    const int self = workspace.comm.rank;
    const int ranks = workspace.comm.size;
    const int peers = args.traffic == Traffic::to_all ? ranks - 1 : 1;
    const auto first = [&](std::uint32_t chunk) {
      for_each_rank(step.group(), workspace, peers, [&](Lanes lanes, int peer) {
        fill_with_nan(lanes, pipeline.cell(step, chunk, peer, self), pipeline.share);
      });
    };
    pipeline.run(step, flags, 2, first, [&](std::uint32_t turn) {
      for_each_rank(step.group(), workspace, peers, [&](Lanes lanes, int mirror) {
        const int sender = ((2 * self) + ranks - mirror) % ranks;  // as far behind this rank as `mirror` is ahead
        read(lanes, pipeline.cell(step, turn - 1, self, sender), pipeline.share);
      });
    });
  }

  PEERHEAP_HOST_DEVICE static void read(Lanes lanes, const std::byte* data, std::uint32_t bytes) {
    const auto* pairs = reinterpret_cast<const WordPair*>(data);
    for (auto at = static_cast<unsigned>(lanes.lane); at < bytes / sizeof(WordPair);
         at += static_cast<unsigned>(lanes.size))
      (void)load<Order::relaxed>(pairs + at);
  }
};

}  // namespace peerheap::kernel
