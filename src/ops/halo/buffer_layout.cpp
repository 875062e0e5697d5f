#include "ops/halo/buffer_layout.hpp"

#include <algorithm>

#include "base/sizes.hpp"
#include "ops/halo/device/round.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::ops {
namespace {

using kernel::DensePackets;
using kernel::item_bytes;
using kernel::ThreadSubgroup;

constexpr std::size_t most_warps = kernel::block_threads / kernel::warp_size;
constexpr std::size_t most_subgroups = most_warps * ThreadSubgroup::a_warp;

// With less, a block's fence costs more than its copy.
constexpr std::size_t least_payload_share = 16 * kib;

std::size_t total_bytes(const std::vector<Face>& faces) {
  std::size_t total = 0;
  for (const Face& face : faces) total += face.bytes;
  return total;
}

/// Packets save a fence and a round trip, and cost their flags and the work of taking them apart.
Algorithm cheapest(const tuning::LinkCosts& costs, std::size_t bytes, std::size_t block_cap) {
  const auto items = static_cast<double>(divide_up(bytes, item_bytes));
  const double extra = items * (((DensePackets::sent_bytes - item_bytes) * costs.speed.sent_us) +
                                (costs.item_us / static_cast<double>(block_cap)));
  return extra <= costs.speed.hop_us + costs.speed.fence_us ? Algorithm::push : Algorithm::one_shot;
}

}  // namespace

// Rounding the number of parts down keeps all of a rank's tasks within one turn of its subgroups.
std::size_t BufferLayout::part_of(std::size_t bytes, std::size_t total, std::size_t subgroups) {
  const std::size_t parts = std::max<std::size_t>(bytes * subgroups / total, 1);
  return round_up(divide_up(bytes, parts), std::size_t{ThreadSubgroup::size} * item_bytes);
}

BufferLayout::BufferLayout(const HaloGrid& grid, int rank, Link link, std::size_t block_cap)
    : algorithm(grid.request(0).options.algorithm) {
  std::vector<std::vector<Face>> all;
  std::size_t most = 0;
  for (int each = 0; each < grid.ranks(); ++each)
    most = std::max(most, total_bytes(all.emplace_back(grid.faces(each))));
  const std::vector<Face>& own = all[static_cast<std::size_t>(rank)];
  const tuning::LinkCosts& costs = tuning::costs_of(link);
  if (algorithm == Algorithm::automatic) algorithm = cheapest(costs, most, block_cap);
  if (algorithm != Algorithm::push && algorithm != Algorithm::one_shot)
    throw InvalidArgument(text("a halo has no algorithm ", to_string(algorithm)));

  const bool by_warp = sends_packets() && link != Link::cpu;
  const std::size_t share = sends_packets() ? costs.share : std::max(costs.share, least_payload_share);
  blocks = std::clamp<std::size_t>(divide_up(most, share), 1, block_cap);
  if (by_warp) blocks = std::clamp(divide_up(own.size(), most_subgroups), blocks, block_cap);
  const auto part = [&](const Face& face) {
    return part_of(face.bytes, most, blocks * (by_warp ? most_subgroups : 1));
  };

  std::vector<std::vector<Slot>> slots;
  for (const auto& theirs : all) {
    Slot next{0, 0};
    slots.emplace_back();
    for (const Face& face : theirs) {
      slots.back().push_back(next);
      if (!face.peer) continue;
      next.offset += sends_packets() ? DensePackets::room_for(face.bytes) : round_up(face.bytes, 128);
      next.first_flag += sends_packets() ? 0 : divide_up(face.bytes, part(face));
    }
    half_bytes = std::max(half_bytes, next.offset);
    flag_bytes =
        std::max(flag_bytes, round_up(sizeof(kernel::Arrivals) + (next.first_flag * sizeof(kernel::Word)), 256));
  }

  std::size_t tasks = 0;
  for (const Face& face : own) {
    PlacedFace& placed =
        faces.emplace_back(PlacedFace{face, slots[static_cast<std::size_t>(rank)][faces.size()], {}, part(face)});
    const std::size_t parts = divide_up(face.bytes, placed.part);
    tasks += parts;
    if (!face.peer) continue;
    const auto peer = static_cast<std::size_t>(*face.peer);
    const auto far_end = std::ranges::find_if(all[peer], [&](const Face& theirs) { return face.faces(theirs); });
    placed.peers_index = static_cast<std::size_t>(far_end - all[peer].begin());
    placed.remote = slots[peer].at(placed.peers_index);
    if (*face.peer == rank) continue;
    face_bytes += face.bytes;
    bytes_sent += sends_packets() ? divide_up(face.bytes, item_bytes) * DensePackets::sent_bytes
                                  : face.bytes + (parts * sizeof(kernel::Word));
  }
  warps = by_warp ? std::clamp<std::size_t>(divide_up(tasks, blocks * ThreadSubgroup::a_warp), 1, most_warps) : 1;
  subgroups = blocks * (by_warp ? warps * ThreadSubgroup::a_warp : 1);
  // If there is room, a spare warp meets the neighbours meanwhile.
  threads = (by_warp ? std::min(warps + 1, most_warps) : most_warps) * kernel::warp_size;
}

}  // namespace peerheap::ops
