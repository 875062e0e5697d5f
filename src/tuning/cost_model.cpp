#include "tuning/cost_model.hpp"

#include <algorithm>
#include <array>

#include "base/sizes.hpp"
#include "kernel/kernel.hpp"

namespace peerheap::tuning {
namespace {

constexpr double at_gigabytes_a_second(double rate) { return 1e-3 / rate; }

constexpr LinkSpeed speed_of(double hop_us, double fence_us, double gigabytes_a_second) {
  return {hop_us, fence_us, at_gigabytes_a_second(gigabytes_a_second), at_gigabytes_a_second(gigabytes_a_second)};
}

constexpr double gpu_block = at_gigabytes_a_second(80);

// The rows for one GPU, pinned memory and the CPU are fitted to measurements. Those for NVLink and PCIe are not: they
// hold published latencies and bandwidths, beside the first row's figures for a block. Bytes sent within one GPU are
// nearly free, but are charged as on NVLink, so that nothing measured there leans on that.
constexpr std::array<LinkCosts, table_of<Link>.size()> table{{
    {Link::same_gpu, "one GPU", speed_of(0.15, 2.4, 370), gpu_block, 0.0005, 2 * kib, 64 * kib, 0, 2048},
    {Link::nvlink, "NVLink", speed_of(1.0, 1.0, 370), gpu_block, 0.0005, 2 * kib, 64 * kib, 0, 2048},
    {Link::pcie, "PCIe", speed_of(1.5, 1.5, 25), gpu_block, 0.0005, 2 * kib, 16 * kib, 0, 512},
    {Link::pinned, "pinned host memory", speed_of(4.0, 20.0, 10), gpu_block, 0.0005, 2 * kib, 16 * kib, 200, 512},
    {Link::cpu, "CPU", speed_of(0.15, 0.04, 20), at_gigabytes_a_second(40), 0.02, 64 * kib, 128 * kib, 0, 0},
}};

double times(std::size_t count, double each) { return static_cast<double>(count) * each; }

}  // namespace

const LinkCosts& costs_of(Link link) { return *std::ranges::find(table, link, &LinkCosts::link); }

double microseconds(Link link, const LinkSpeed& speed, const Traffic& traffic) {
  const LinkCosts& costs = costs_of(link);
  return times(traffic.launches, (traffic.hops * speed.hop_us) + (traffic.fences * speed.fence_us)) +
         times(traffic.sent, speed.sent_us) +
         ((times(traffic.moved, costs.moved_us) + times(traffic.packets, costs.packet_us)) / traffic.blocks);
}

double microseconds(Link link, const LinkSpeed& speed, const PipelineTraffic& traffic, std::size_t chunks, int blocks) {
  const double flag_us = speed.hop_us + speed.fence_us;
  const double sending = times(traffic.sent, traffic.to_next_only ? speed.sent_to_next_us : speed.sent_us);
  const double copying = times(traffic.moved, costs_of(link).moved_us) / blocks;
  // The first chunk has nothing to overlap with.
  return ((traffic.stages - 1) * flag_us) + std::max({times(chunks - 1, flag_us), sending, copying}) +
         (std::min(sending, copying) / static_cast<double>(chunks));
}

int threads_for(std::size_t lanes) {
  return static_cast<int>(std::min<std::size_t>(
      round_up(std::max<std::size_t>(lanes, 1), kernel::warp_size) + kernel::warp_size, kernel::block_threads));
}

}  // namespace peerheap::tuning
