#include "ops/halo/remote_faces.hpp"

#include <map>

#include "base/sizes.hpp"
#include "ops/halo/device/box.hpp"

namespace peerheap::ops {

RemoteFaces::RemoteFaces(const BufferLayout& buffer_layout, const bootstrap::RankMap& rank_map)
    : places_(buffer_layout.faces.size()) {
  std::map<int, std::vector<std::size_t>> by_peer;
  for (std::size_t index = 0; index < buffer_layout.faces.size(); ++index) {
    if (const auto peer = buffer_layout.faces[index].face.peer; peer && !rank_map.is_local(*peer))
      by_peer[*peer].push_back(index);
  }
  const auto take = [&](std::size_t face) {
    return std::exchange(bytes_, bytes_ + round_up(buffer_layout.faces[face].face.bytes, kernel::item_bytes));
  };
  for (auto& [peer, faces] : by_peer) {
    const std::size_t begin = bytes_;
    std::map<std::size_t, std::size_t> out;
    for (const std::size_t face : faces) out[face] = take(face);
    runs_.push_back({peer, begin, bytes_ - begin});
    // A transfer has the faces in its sender's order.
    std::ranges::sort(faces, {}, [&](std::size_t face) { return buffer_layout.faces[face].peers_index; });
    for (const std::size_t face : faces) places_[face] = {out[face], take(face)};
  }
}

std::vector<nccl::Transfer> RemoteFaces::transfers(std::byte* memory) const {
  std::vector<nccl::Transfer> all;
  for (const auto& [peer, begin, bytes] : runs_) {
    all.push_back({peer, memory + begin, bytes, true});
    all.push_back({peer, memory + begin + bytes, bytes, false});
  }
  return all;
}

}  // namespace peerheap::ops
