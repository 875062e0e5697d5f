#include "tuning/cost_model.hpp"

#include <algorithm>
#include <array>

#include "base/sizes.hpp"
#include "kernel/kernel.hpp"

namespace peerheap::tuning {
namespace {

constexpr double at_gigabytes_a_second(double rate) { return 1e-3 / rate; }

// The rows for one GPU, pinned memory and the CPU are fitted to measurements. Those for NVLink and PCIe are not: they
// hold published latencies and bandwidths, beside the first row's figures for a block. Bytes sent within one GPU are
// nearly free, but are charged as on NVLink, so that nothing measured there leans on that.
constexpr std::array<LinkCosts, table_of<Link>.size()> table{{
    {Link::same_gpu, "one GPU", 0.15, 2.4, at_gigabytes_a_second(370), at_gigabytes_a_second(80), 0.0005, 2 * kib, 0,
     2048},
    {Link::nvlink, "NVLink", 1.0, 1.0, at_gigabytes_a_second(370), at_gigabytes_a_second(80), 0.0005, 2 * kib, 0, 2048},
    {Link::pcie, "PCIe", 1.5, 1.5, at_gigabytes_a_second(25), at_gigabytes_a_second(80), 0.0005, 2 * kib, 0, 512},
    {Link::pinned, "pinned host memory", 4.0, 20.0, at_gigabytes_a_second(10), at_gigabytes_a_second(80), 0.0005,
     2 * kib, 200, 512},
    {Link::cpu, "CPU", 0.15, 0.04, at_gigabytes_a_second(20), at_gigabytes_a_second(40), 0.02, 64 * kib, 0, 0},
}};

}  // namespace

const LinkCosts& costs_of(Link link) { return *std::ranges::find(table, link, &LinkCosts::link); }

double microseconds(Link link, const Traffic& traffic) {
  const LinkCosts& costs = costs_of(link);
  const auto times = [](std::size_t count, double each) { return static_cast<double>(count) * each; };
  return times(traffic.launches, (traffic.hops * costs.hop_us) + (traffic.fences * costs.fence_us)) +
         times(traffic.sent, costs.sent_us) +
         ((times(traffic.moved, costs.moved_us) + times(traffic.packets, costs.packet_us)) / traffic.blocks);
}

int threads_for(std::size_t lanes) {
  return static_cast<int>(std::min<std::size_t>(
      round_up(std::max<std::size_t>(lanes, 1), kernel::warp_size) + kernel::warp_size, kernel::block_threads));
}

}  // namespace peerheap::tuning
