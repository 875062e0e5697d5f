// The kinds of link between ranks.
#pragma once

#include "base/names.hpp"

namespace peerheap {

enum class Link : std::uint8_t { same_gpu, nvlink, pcie, pinned, cpu };

struct LinkInfo {
  Link value;
  const char* name;  // in the tuning file
  int slowness;      // a communicator goes by its slowest link
  bool is_direct;    // whether it joins GPUs' own memory
};

template <>
inline constexpr auto table_of<Link> = std::to_array<LinkInfo>({
    {Link::same_gpu, "one_gpu", 0, true},
    {Link::nvlink, "nvlink", 1, true},
    {Link::pcie, "pcie", 2, true},
    {Link::pinned, "pinned", 3, false},
    {Link::cpu, "host", 4, false},
});

constexpr bool is_slower(Link link, Link other) { return row_of(link)->slowness > row_of(other)->slowness; }
constexpr Link slower_of(Link link, Link other) { return is_slower(link, other) ? link : other; }

}  // namespace peerheap
