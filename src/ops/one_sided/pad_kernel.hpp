// The signals of PyTorch's symmetric memory, on a pad that its kernels and ours share.
//
// Word `channel * ranks + sender` of the receiver's pad holds one token. The sender waits until it is 0 and then
// release-stores 1. The receiver acquires the 1 and stores 0. PyTorch does both by compare-and-swap; with one thread at
// each end that is the same, and this way needs no remote atomics. A barrier puts a token to each other rank and takes
// one.
#pragma once

#include "kernel/kernel.hpp"

namespace peerheap::kernel {

enum class PadAction : std::uint8_t { put_signal, wait_signal, barrier };

struct SignalPad {
  struct Args {
    Handle comm;
    PackedCall call;
    std::uint32_t* words;   // the channel's, in this rank's pad
    std::ptrdiff_t stride;  // in words, to the next rank's
    PadAction action;
    int peer;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid /*grid*/, const Args& args) {
    wait_for_stream();
    const Handle& comm = args.comm;
    bool ok = !has_failed(comm);
    const auto for_peers = [&](auto word_of, std::uint32_t found) {
      PEERHEAP_NO_UNROLL
      for (int peer = group.lane(); ok && peer < comm.size; peer += group.size()) {
        if (args.action == PadAction::barrier ? peer == comm.rank : peer != args.peer) continue;
        std::uint32_t* word = word_of(peer);
        ok = wait_for(comm, args.call, 0, [&] { return device::detail::acquire(word) == found; }, [&] { return peer; });
        if (ok) device::detail::release(word, 1 - found);
      }
    };
    if (args.action != PadAction::wait_signal)
      for_peers([&](int peer) { return args.words + ((peer - comm.rank) * args.stride) + comm.rank; }, 0);
    if (args.action != PadAction::put_signal) for_peers([&](int peer) { return args.words + peer; }, 1);
    group.sync();
  }
};

}  // namespace peerheap::kernel
