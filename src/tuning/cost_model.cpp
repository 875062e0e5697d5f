#include "tuning/cost_model.hpp"

#include <algorithm>
#include <array>

#include "base/sizes.hpp"
#include "kernel/packet.hpp"

namespace peerheap::tuning {
namespace {

constexpr double at_gigabytes_a_second(double rate) { return 1e-3 / rate; }

constexpr LinkSpeed speed_of(double hop_us, double fence_us, double gigabytes_a_second) {
  return {hop_us, fence_us, at_gigabytes_a_second(gigabytes_a_second), at_gigabytes_a_second(gigabytes_a_second)};
}

// The rows for one GPU, pinned memory and the CPU are fitted to measurements. The speeds for NVLink and PCIe are
// published ones, and serve only where the links cannot be measured.
constexpr LinkCosts between_gpus(Link link, const char* name, LinkSpeed speed, std::size_t chunk,
                                 std::size_t matmul_rows) {
  return {.link = link,
          .name = name,
          .speed = speed,
          .moved_us = at_gigabytes_a_second(140),
          .packet_us = 0.0019,
          .item_us = 0.0007,
          .spilled_us = at_gigabytes_a_second(6000),
          .read_back = 0,
          .overlaps = link != Link::same_gpu,
          .first_pass = kernel::packet_payload * kernel::block_threads,
          .share = 2 * kib,
          .direct_share = 2 * kib,
          .chunk = chunk,
          .poll_pause_ns = 0,
          .matmul_rows = matmul_rows};
}

// Reads cross the link too. A few blocks that go round a loop read and write at once, where many would take turns.
constexpr LinkCosts through_host_memory() {
  LinkCosts costs = between_gpus(Link::pinned, "pinned host memory", speed_of(2.4, 1.1, 15), 512 * kib, 512);
  costs.packet_us = costs.item_us = 0;
  costs.read_back = 0.6;
  costs.direct_share = 128 * kib;
  costs.poll_pause_ns = 200;
  return costs;
}

constexpr std::array<LinkCosts, table_of<Link>.size()> table{{
    between_gpus(Link::same_gpu, "one GPU", speed_of(1.15, 2.0, 2500), 16 * mib, 2048),
    between_gpus(Link::nvlink, "NVLink", speed_of(1.0, 1.0, 370), 16 * mib, 2048),
    between_gpus(Link::pcie, "PCIe", speed_of(1.5, 1.5, 25), 512 * kib, 512),
    through_host_memory(),
    {.link = Link::cpu,
     .name = "CPU",
     .speed = speed_of(0.15, 0.04, 20),
     .moved_us = at_gigabytes_a_second(40),
     .packet_us = 0.02,
     .item_us = 0.02,
     .spilled_us = 0,
     .read_back = 0,
     .overlaps = false,
     .first_pass = 0,
     .share = 64 * kib,
     .direct_share = 64 * kib,
     .chunk = 128 * kib,
     .poll_pause_ns = 0,
     .matmul_rows = 0},
}};

double times(std::size_t count, double each) { return static_cast<double>(count) * each; }

double spilling(const LinkCosts& costs, const LinkSpeed& speed, double moved) {
  constexpr auto cached = static_cast<double>(18 * mib);
  return std::max((moved * speed.sharing) - cached, 0.0) * costs.spilled_us;
}

}  // namespace

const LinkCosts& costs_of(Link link) { return *std::ranges::find(table, link, &LinkCosts::link); }

LinkSpeed usual_speed(Link link, int ranks) {
  if (link != Link::same_gpu) return costs_of(link).speed;
  LinkSpeed speed = speed_of(0.75 + (0.1 * ranks), 1.33 + (0.175 * ranks), 10'000.0 / ranks);
  speed.sharing = ranks;
  return speed;
}

std::size_t chunk_of_a_block(Link link, std::size_t blocks) {
  const LinkCosts& costs = costs_of(link);
  // A GPU's block has 64 KiB of loads in flight, and more would only crowd the L2 cache.
  return link == Link::cpu ? costs.chunk : std::clamp(costs.chunk / blocks, 16 * kib, 64 * kib);
}

Traffic push_traffic(Link link, std::size_t bytes, std::size_t peers, bool serves_all, int blocks) {
  const std::size_t overlapped = costs_of(link).first_pass * static_cast<unsigned>(blocks) * (serves_all ? peers : 1);
  return {.hops = 1,
          .sent = 3 * peers * bytes,  // half are flags, and polls read them more than once
          // A thread that only copies has several in flight.
          .packets = ((peers * bytes) - std::min(peers * bytes, overlapped)) / kernel::packet_payload *
                     (serves_all ? 10 : 8) / 10,
          .blocks = blocks};
}

double microseconds(Link link, const LinkSpeed& speed, const Traffic& traffic) {
  const LinkCosts& costs = costs_of(link);
  return times(traffic.launches, (traffic.hops * speed.hop_us) + (traffic.fences * speed.fence_us)) +
         times(traffic.sent, speed.sent_us) + times(traffic.read_back, costs.read_back * speed.sent_us) +
         spilling(costs, speed, static_cast<double>(traffic.moved)) +
         ((times(traffic.moved, costs.moved_us) + times(traffic.packets, costs.packet_us)) / traffic.blocks);
}

double microseconds(Link link, const LinkSpeed& speed, const PipelineTraffic& traffic, std::size_t chunks, int blocks) {
  const LinkCosts& costs = costs_of(link);
  const double flag_us = speed.hop_us + speed.fence_us;
  const double sending = times(traffic.sent, traffic.to_next_only ? speed.sent_to_next_us : speed.sent_us);
  const bool stay_cached = traffic.cell_bytes * static_cast<unsigned>(speed.sharing) <= 32 * mib;
  const double copying =
      (times(traffic.moved, costs.moved_us) / blocks) + times(chunks - 1, 0.22 * flag_us) +
      spilling(costs, speed,
               static_cast<double>(traffic.moved) - (stay_cached ? 0.6 * static_cast<double>(traffic.sent) : 0));
  // The first chunk has nothing to overlap with.
  const double exposed = std::min(sending, copying) / static_cast<double>(costs.overlaps ? chunks : 1);
  return (2 * speed.hop_us) + ((traffic.stages - 1) * flag_us) + std::max(sending, copying) + exposed +
         (costs.read_back * sending / static_cast<double>(chunks));
}

int threads_for(std::size_t lanes) {
  return static_cast<int>(std::min<std::size_t>(
      round_up(std::max<std::size_t>(lanes, 1), kernel::warp_size) + kernel::warp_size, kernel::block_threads));
}

}  // namespace peerheap::tuning
