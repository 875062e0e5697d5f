// The one-sided calls on a stream. peerheap/device/signal.hpp describes the signal protocol.
#pragma once

#include "kernel/kernel.hpp"
#include "peerheap/device/signal.hpp"
#include "peerheap/device/value.hpp"

namespace peerheap::kernel {

/// A put or a get, then optionally a signal. A launch that signals must have one block.
struct Transfer {
  struct Args {
    Handle comm{};
    std::byte* destination = nullptr;
    const std::byte* source = nullptr;
    std::size_t bytes = 0;
    std::size_t share = 0;
    bool nan_on_failure = false;
    bool signals = false;
    int peer = 0;
    int channel = 0;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    wait_for_stream();
    admit_next_kernel();  // this kernel waits for nobody
    const Range part = share_of(args.bytes, args.share, static_cast<unsigned>(grid.block));
    if (group.all(!has_failed(args.comm))) {
      copy(lanes_of(group), args.destination + part.begin, args.source + part.begin, part.bytes);
      if (args.signals) device::signal(group, device::detail::view_of(args.comm), args.peer, args.channel);
    } else if (args.nan_on_failure) {
      fill_with_nan(lanes_of(group), args.destination + part.begin, part.bytes);
    }
  }
};

struct WaitSignal {
  struct Args {
    Handle comm;
    int peer;
    int channel;
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid /*grid*/, const Args& args) {
    wait_for_stream();
    if (device::wait_signal(group, device::detail::view_of(args.comm), args.peer, args.channel)) admit_next_kernel();
  }
};

template <class Unsigned>
struct WaitValue {
  struct Args {
    Handle comm;
    const Unsigned* word;
    Unsigned value;
    int writer;
    bool exact;
  };

  /// The next kernel is not admitted early: it could take the multiprocessors that the writer's work still needs.
  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid /*grid*/, const Args& args) {
    wait_for_stream();
    (void)device::detail::wait_for_value(group, args.comm, args.word, args.value, args.writer, args.exact);
  }
};

}  // namespace peerheap::kernel
