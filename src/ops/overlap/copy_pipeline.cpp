#include "ops/overlap/copy_pipeline.hpp"

#include "kernel/kernels.hpp"

namespace peerheap::ops {

std::vector<Box> Box::cut(std::size_t most, std::size_t grain) const {
  std::vector<Box> parts;
  if (empty()) return parts;
  if (length <= most) {
    const std::size_t together = divide_up(slabs, divide_up(slabs, std::min(most / length, slabs)));
    for (std::size_t done = 0; done < slabs; done += together)
      parts.push_back({slab + done, std::min(together, slabs - done), begin, length});
    return parts;
  }
  const std::size_t step = std::min(round_up(divide_up(length, divide_up(length, most)), grain), most);
  for (std::size_t i = 0; i < slabs; ++i) {
    for (std::size_t done = 0; done < length; done += step)
      parts.push_back({slab + i, 1, begin + done, std::min(step, length - done)});
  }
  return parts;
}

Box Sharding::whole() const {
  std::size_t longest = 0;
  for (std::size_t rank = 0; rank + 1 < starts.size(); ++rank) longest = std::max(longest, rows(rank));
  return {0, slabs, 0, longest};
}

std::vector<Box> Sharding::pieces(const Box& band, std::size_t room) const {
  const Box bytes = in_bytes(band);
  if (bytes.empty()) return {bytes};
  std::vector<Box> all = Box{bytes.slab, bytes.slabs, bytes.begin, staged_pitch(bytes)}.cut(room, 256);
  for (Box& piece : all) piece = piece.within(bytes.begin + bytes.length);
  return all;
}

CopyEnginePipeline::CopyEnginePipeline(CollectiveCall& collective, exec::Schedule& tasks)
    : call(collective), schedule(tasks) {
  if (!call.context().topology().gpu)
    schedule.set_failure_check([comm = call.context().workspace().comm] { return device::detail::has_failed(comm); });
}

std::byte* CopyEnginePipeline::slot(std::size_t piece, std::size_t owner, std::size_t sender) const {
  const kernel::Workspace& workspace = call.context().workspace();
  return workspace.comm.at<std::byte>(static_cast<int>(owner),
                                      workspace.staging(static_cast<int>(piece % 2), static_cast<int>(sender)));
}

std::vector<std::size_t> CopyEnginePipeline::peers() const {
  std::vector<std::size_t> all(call.ranks() - 1);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = (call.self() + 1 + i) % call.ranks();
  return all;
}

Mark CopyEnginePipeline::barrier(Mark after, bool last) {
  const kernel::Barrier::Args args = call.for_kernel({nullptr, 0});
  const std::uint32_t piece = last ? 1 : 0;  // only the last counts the collective as done
  return schedule.add(exec::Launch{kernel::CommonKernels::id<kernel::Barrier>(), &args, sizeof(args),
                                   exec::Ordering::collective, 1, kernel::warp_size, 2, piece, piece + 1},
                      exec::StreamSlot::side, {after});
}

}  // namespace peerheap::ops
