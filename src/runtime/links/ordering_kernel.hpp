// Tries, between every pair of ranks at once, the orderings that all protocols rest on. It uses their own flags, cells
// and packets, and checks each word on arrival. Odd blocks fill the links, while even ones race through short rounds.
#pragma once

#include "kernel/float16.hpp"
#include "kernel/pipeline.hpp"
#include "kernel/subgroups.hpp"

namespace peerheap::kernel {

/// Each has a word in the answer for each sender.
enum class OrderingFault : std::uint8_t { flag_before_payload, slot_reused_early, torn_packet };

struct OrderingTest {
  struct Args {
    Collective collective;
    Pipeline pipeline;
    std::uint32_t first_tag;  // each round's data has a tag that no earlier round had
    bool in_packets;
    Word* faults;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    constexpr std::uint32_t short_round = 128;
    const std::uint32_t bytes = grid.block % 2 != 0 ? args.pipeline.share : short_round;
    wait_for_stream();
    Step step(group, grid, args.collective);
    Flags flags(step);
    step.post_call();
    args.in_packets ? send_packets(step, flags, args, bytes) : send_payloads(step, flags, args, bytes);
    step.finish();
  }

 private:
  using Vector = Chunk<16>;

  PEERHEAP_HOST_DEVICE static Vector pattern(std::uint32_t tag, int sender, std::uint32_t at) {
    const std::uint32_t mixed = (tag * 0x9E3779B1) ^ (static_cast<unsigned>(sender) << 24) ^ at;
    return {{tag, mixed, ~tag, ~mixed}};
  }

  PEERHEAP_HOST_DEVICE static void note(const Args& args, OrderingFault fault, int sender) {
    store<Order::relaxed>(&args.faults[(static_cast<int>(fault) * rank_limit) + sender], 1);
  }

  template <class Function>
  PEERHEAP_HOST_DEVICE static void for_each_vector(Lanes lanes, std::uint32_t bytes, Function function) {
    constexpr std::uint32_t width = sizeof(Vector);
    PEERHEAP_NO_UNROLL
    for (auto at = static_cast<unsigned>(lanes.lane) * width; at < bytes;
         at += static_cast<unsigned>(lanes.size) * width)
      function(at);
  }

  template <Group G>
  PEERHEAP_HOST_DEVICE static void send_payloads(Step<G>& step, Flags<G>& flags, const Args& args,
                                                 std::uint32_t bytes) {
    const int self = step.comm().rank;
    const auto write = [&](std::uint32_t round) {
      for_each_other(step.group(), step.workspace(), [&](Lanes lanes, int peer) {
        std::byte* cell = args.pipeline.cell(step, round, peer, self);
        for_each_vector(lanes, bytes,
                        [&](std::uint32_t at) { pattern(args.first_tag + round, self, at).write(cell + at); });
      });
    };
    args.pipeline.run(step, flags, 2, write, [&](std::uint32_t turn) {
      const std::uint32_t tag = args.first_tag + turn - 1;
      for_each_other(step.group(), step.workspace(), [&](Lanes lanes, int peer) {
        const std::byte* cell = args.pipeline.cell(step, turn - 1, self, peer);
        for_each_vector(lanes, bytes, [&](std::uint32_t at) {
          const Vector found = Vector::read(cell + at);
          const auto got = same_bits<WordPair>(found);
          const auto wanted = same_bits<WordPair>(pattern(tag, peer, at));
          if (got.first == wanted.first && got.second == wanted.second) return;
          const bool is_later = found.word[0] - tag - 1 < args.pipeline.chunks;
          note(args, is_later ? OrderingFault::slot_reused_early : OrderingFault::flag_before_payload, peer);
        });
      });
    });
  }

  /// A thread has heard from its peers' threads in one round before it sends in the next, so two cells are enough.
  template <Group G>
  PEERHEAP_HOST_DEVICE static void send_packets(Step<G>& step, Flags<G>& flags, const Args& args, std::uint32_t bytes) {
    const Workspace& workspace = step.workspace();
    const int self = workspace.comm.rank;
    const auto for_each_packet = [&](auto function) {
      PEERHEAP_NO_UNROLL
      for (int i = 0; i < workspace.comm.size - 1; ++i)
        for_each_vector(lanes_of(step.group()), bytes, [&](std::uint32_t at) { function(workspace.other(i), at); });
    };
    const auto packet = [&](std::uint32_t round, int owner, int sender, std::uint32_t at) {
      return reinterpret_cast<WordPair*>(args.pipeline.cell(step, round % 2, owner, sender) + at);
    };
    const auto data = [&](std::uint32_t round, int sender, std::uint32_t at) {
      return same_bits<WordPair>(pattern(args.first_tag + round, sender, at)).first;
    };

    for_each_packet([&](int peer, std::uint32_t at) {
      for (std::uint32_t half = 0; half < 2; ++half) store<Order::relaxed>(packet(half, peer, self, at), WordPair{});
    });
    flags.arrive();
    step.check_calls();
    flags.meet();
    PEERHEAP_NO_UNROLL
    for (std::uint32_t round = 0; round < args.pipeline.chunks && step.ok(); ++round) {
      const PacketFlag flag(args.first_tag + round);
      for_each_packet([&](int peer, std::uint32_t at) {
        store<Order::relaxed>(packet(round, peer, self, at), flag.wrap(data(round, self, at)));
      });
      for_each_packet([&](int peer, std::uint32_t at) {
        const WordPair found = step.wait_for_packet(peer, packet(round, self, peer, at), flag);
        if (step.ok() && payload(found) != data(round, peer, at)) note(args, OrderingFault::torn_packet, peer);
      });
    }
  }
};

}  // namespace peerheap::kernel
