#include "ops/halo/buffer_layout.hpp"

#include <algorithm>

#include "base/sizes.hpp"
#include "ops/halo/device/round.hpp"

namespace peerheap::ops {
namespace {

using protocol::DensePackets;
using protocol::item_bytes;
using protocol::Team;

constexpr std::size_t most_warps = protocol::block_threads / protocol::warp_size;
constexpr std::size_t most_teams = most_warps * Team::a_warp;

// With less, a block's fence costs more than its copy.
constexpr std::size_t least_payload_share = 16 * kib;

std::size_t total_bytes(const std::vector<Face>& faces) {
  std::size_t total = 0;
  for (const Face& face : faces) total += face.bytes;
  return total;
}

/// Packets save a fence, and cost their flags and the work of taking them apart.
Algorithm cheapest(const LinkCosts& costs, std::size_t bytes, std::size_t block_cap) {
  const auto items = static_cast<double>(divide_up(bytes, item_bytes));
  const double extra = items * (((DensePackets::sent_bytes - item_bytes) * costs.sent_us) +
                                (costs.packet_us / static_cast<double>(block_cap)));
  return extra <= costs.fence_us ? Algorithm::push : Algorithm::one_shot;
}

}  // namespace

// Rounding the number of parts down keeps all of a rank's tasks within one turn of its teams.
std::size_t Wiring::part_of(std::size_t bytes, std::size_t total, std::size_t teams) {
  const std::size_t parts = std::max<std::size_t>(bytes * teams / total, 1);
  return round_up(divide_up(bytes, parts), std::size_t{Team::size} * item_bytes);
}

Wiring::Wiring(const HaloGrid& grid, int rank, Link link, std::size_t block_cap)
    : algorithm(grid.request(0).options.algorithm) {
  std::vector<std::vector<Face>> all;
  std::size_t most = 0;
  for (int each = 0; each < grid.ranks(); ++each)
    most = std::max(most, total_bytes(all.emplace_back(grid.faces(each))));
  const std::vector<Face>& own = all[static_cast<std::size_t>(rank)];
  const LinkCosts& costs = costs_of(link);
  if (algorithm == Algorithm::automatic) algorithm = cheapest(costs, most, block_cap);

  const bool by_warp = sends_packets() && link != Link::cpu;
  const std::size_t share = sends_packets() ? costs.share : std::max(costs.share, least_payload_share);
  blocks = std::clamp<std::size_t>(divide_up(most, share), 1, block_cap);
  if (by_warp) blocks = std::clamp(divide_up(own.size(), most_teams), blocks, block_cap);
  const auto part = [&](const Face& face) { return part_of(face.bytes, most, blocks * (by_warp ? most_teams : 1)); };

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
    flag_bytes = std::max(flag_bytes, round_up(next.first_flag * sizeof(protocol::Word), 256));
  }

  std::size_t tasks = 0;
  for (const Face& face : own) {
    WiredFace& wired =
        faces.emplace_back(WiredFace{face, slots[static_cast<std::size_t>(rank)][faces.size()], {}, part(face)});
    const std::size_t parts = divide_up(face.bytes, wired.part);
    tasks += parts;
    if (!face.peer) continue;
    const auto peer = static_cast<std::size_t>(*face.peer);
    const auto far_end = std::ranges::find_if(all[peer], [&](const Face& theirs) { return face.faces(theirs); });
    wired.peers_index = static_cast<std::size_t>(far_end - all[peer].begin());
    wired.remote = slots[peer].at(wired.peers_index);
    if (*face.peer == rank) continue;
    face_bytes += face.bytes;
    bytes_sent += sends_packets() ? divide_up(face.bytes, item_bytes) * DensePackets::sent_bytes
                                  : face.bytes + (parts * sizeof(protocol::Word));
  }
  warps = by_warp ? std::clamp<std::size_t>(divide_up(tasks, blocks * Team::a_warp), 1, most_warps) : 1;
  teams = blocks * (by_warp ? warps * Team::a_warp : 1);
  // If there is room, a spare warp checks the ranks' calls meanwhile.
  threads = (by_warp ? std::min(warps + 1, most_warps) : most_warps) * protocol::warp_size;
}

}  // namespace peerheap::ops
