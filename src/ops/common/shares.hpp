// How a reduction's message is cut into launches, and those into the blocks' shares. Pure logic.
#pragma once

#include <algorithm>

#include "base/sizes.hpp"
#include "kernel/reduce_args.hpp"

namespace peerheap::ops {

struct Shares {
  int blocks;
  std::size_t launches;
  std::uint32_t bytes;  // these three as in kernel::AllReduceArgs
  std::uint32_t whole;
  std::uint32_t last;

  /// A launch's piece is cut into `slices`, each of which must fit `room`. A block is worth `least` bytes of one.
  static Shares of(std::size_t message, std::size_t slices, std::size_t room, std::size_t block_cap,
                   std::size_t least) {
    constexpr std::size_t grain = 128;  // keeps blocks off each other's cache lines
    const std::size_t slice = std::max<std::size_t>(divide_up(message, slices), 1);
    const std::size_t blocks = std::min({divide_up(slice, least), block_cap, room / grain});
    const std::size_t most = std::min(round_down(room / blocks, grain), kernel::share_limit);
    const std::size_t launches = divide_up(slice, blocks * most);
    const std::size_t share = round_up(divide_up(slice, launches * blocks), grain);
    return {static_cast<int>(blocks), launches, static_cast<std::uint32_t>(share),
            static_cast<std::uint32_t>(message / share), static_cast<std::uint32_t>(message % share)};
  }
};

}  // namespace peerheap::ops
