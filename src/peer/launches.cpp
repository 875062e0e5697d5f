#include "peer/launches.hpp"

#include <algorithm>
#include <climits>

#include "base/sizes.hpp"
#include "exec/host/host_kernel.hpp"
#include "peer/kernels.hpp"

namespace peerheap::peer {
namespace {

using kernel::MatrixKernels;

kernel::MatrixCopy entry_for(exec::Copy copy) {
  if (copy.slabs == 1 || (copy.destination_pitch == copy.bytes && copy.source_pitch == copy.bytes))
    copy = {copy.destination, copy.source, copy.bytes * copy.slabs};
  const std::uintptr_t all = reinterpret_cast<std::uintptr_t>(copy.destination) |
                             reinterpret_cast<std::uintptr_t>(copy.source) | copy.bytes | copy.destination_pitch |
                             copy.source_pitch;
  std::uint32_t unit = 1;
  for (const std::uint32_t wider : {2U, 4U, 16U}) unit = all % wider == 0 ? wider : unit;
  return {static_cast<std::byte*>(copy.destination),
          static_cast<const std::byte*>(copy.source),
          copy.destination_pitch,
          copy.source_pitch,
          copy.bytes / unit,
          copy.slabs,
          0,
          unit};
}

/// Takes as many from the front as fit one launch, and returns the rest.
template <std::uint32_t capacity>
std::span<const exec::Copy> launch_some(std::span<const exec::Copy> copies, const Launcher& launch) {
  using Kernel = kernel::CopyMatrices<capacity>;
  typename Kernel::Args args{};
  std::size_t tiles = 0;
  for (; !copies.empty() && args.count < capacity; copies = copies.subspan(1)) {
    kernel::MatrixCopy entry = entry_for(copies.front());
    const std::size_t more = divide_up(entry.width * entry.rows, kernel::tile_units);
    if (more == 0) continue;
    if (tiles + more > INT_MAX) break;  // one array has too few bytes for that
    entry.first_tile = static_cast<std::uint32_t>(tiles);
    args.copies[args.count++] = entry;
    tiles += more;
  }
  if (tiles != 0)
    launch({MatrixKernels::id<Kernel>(), &args, sizeof(args), exec::Ordering::stream, static_cast<int>(tiles),
            kernel::block_threads});
  return copies;
}

}  // namespace

void launch_copies(std::span<const exec::Copy> copies, const Launcher& launch) {
  while (!copies.empty()) {
    copies = copies.size() <= kernel::few_copies ? launch_some<kernel::few_copies>(copies, launch)
                                                 : launch_some<kernel::many_copies>(copies, launch);
  }
}

void launch_sum(const Sum& sum, const Launcher& launch) {
  const bool dense = sum.pitch == sum.row_bytes && std::ranges::all_of(sum.addends, [&](const auto& addend) {
                       return addend.second == sum.row_bytes;
                     });
  kernel::SumMatricesArgs args{sum.output,           sum.pitch, dense ? sum.row_bytes * sum.rows : sum.row_bytes,
                               dense ? 1 : sum.rows, 0,         {}};
  const std::size_t tiles = divide_up(divide_up(args.row_bytes, 16) * args.rows, kernel::tile_units);
  for (std::size_t i = 0; i < sum.addends.size() && tiles != 0; ++i) {
    args.addends[args.count++] = {sum.addends[i].first, sum.addends[i].second};
    if ((i + 1) % (kernel::addend_limit - 1) != 0 && i + 1 != sum.addends.size()) continue;
    launch({MatrixKernels::reducing_id<kernel::SumMatrices>(sum.type, ReduceOp::sum, rank_limit), &args, sizeof(args),
            exec::Ordering::stream, static_cast<int>(tiles), kernel::block_threads});
    args.addends[0] = {sum.output, sum.pitch};
    args.count = 1;
  }
}

void run_on_cpu(const exec::Launch& launch) {
  exec::LaneBarrier shared;
  for (int block = 0; block < launch.blocks; ++block)
    exec::host_kernel(launch.kernel)(exec::LaneGroup(0, 1, shared), {block, launch.blocks, 0, 1}, launch.args);
}

}  // namespace peerheap::peer
