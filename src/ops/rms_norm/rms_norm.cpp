#include "peerheap/rms_norm.hpp"

#include <cmath>

#include "ops/all_reduce/all_reduce.hpp"
#include "ops/rms_norm/kernels.hpp"

namespace peerheap {
namespace {

using kernel::RmsNormArgs;
using kernel::RmsNormKernels;
using ops::Checked;
using ops::CollectiveCall;

/// Leaves the collective to be filled in, once the call has its description.
RmsNormArgs check_norm_arrays(CollectiveCall& call, const RmsNormArrays& arrays, float epsilon) {
  const DataType type = arrays.input.type();
  const std::size_t count = arrays.input.count();
  const std::size_t width = arrays.weight.count();
  call.check_model_type(type);
  if (!std::isfinite(epsilon) || epsilon < 0) call.refuse("eps is ", epsilon, ", and must be finite and not negative");
  const Checked input = call.check_array("input", arrays.input);
  const Checked weight = call.check_sized("weight", arrays.weight, width, type);
  if (width == 0 || weight.bytes > kernel::norm_row_limit)
    call.refuse("weight has ", width, " elements, and must have from 1 to ", kernel::norm_row_limit / size_of(type));
  if (count % width != 0) call.refuse("input has ", count, " elements, which are not whole rows of ", width);
  const Checked residual = call.check_sized("residual", arrays.residual, count, type);
  const Checked output = call.check_sized("output", arrays.output, count, type);
  const Checked new_residual = call.check_sized("residual_output", arrays.residual_output, count, type);
  call.check_apart_or_at("residual_output", new_residual, "residual", residual, 0);
  call.check_apart("residual_output", new_residual, "input", input);
  call.check_apart("residual_output", new_residual, "output", output);
  call.check_apart("residual_output", new_residual, "weight", weight);
  call.check_apart("output", output, "residual", residual);
  call.check_apart("output", output, "weight", weight);
  Checked fp8{nullptr, 0};
  Checked scale{nullptr, 0};
  if (arrays.fp8_output) {
    fp8 = call.check_sized("fp8_output", as_numbers(*arrays.fp8_output), count, DataType::float8_e4m3fn);
    scale = call.check_sized("fp8_scale", arrays.fp8_scale, 1, DataType::float32);
    call.check_aligned("fp8_scale", scale.data, sizeof(float));
    for (const Checked& other : {input, residual, weight, output, new_residual, scale})
      call.check_apart("fp8_output", fp8, "another array", other);
    for (const Checked& other : {output, new_residual}) call.check_apart("fp8_scale", scale, "an output", other);
  }

  call.describe(arrays.input);
  call.description.layout = width & runtime::Call::layout_mask;
  call.description.input = input.identity;
  call.description.output = output.identity;
  return {.collective = call.for_kernel(output),
          .input = input.data,
          .residual = residual.data,
          .weight = weight.data,
          .new_residual = new_residual.data,
          .rows = count / width,
          .row_bytes = static_cast<std::uint32_t>(weight.bytes),
          .tiles = static_cast<std::uint32_t>(round_up(divide_up(weight.bytes, kernel::norm_tile_bytes), 2)),
          .epsilon = epsilon,
          .fp8_output = fp8.data,
          .fp8_scale = reinterpret_cast<const float*>(scale.data)};
}

bool fuses(const CollectiveCall& call, const RmsNormArgs& args, Algorithm asked, Algorithm planned,
           std::size_t block_cap) {
  const std::size_t tiles = args.rows * args.tiles;
  if (tiles * 2 * kernel::norm_tile_bytes > call.context().workspace().inbox_slot) return false;
  const Link link = call.context().topology().link;
  if (asked != Algorithm::automatic || link == Link::cpu) return planned == Algorithm::push;
  // A second launch costs less than a second tile for each warp.
  return tiles <= block_cap * (kernel::block_threads / kernel::warp_size) &&
         (planned == Algorithm::push || !is_slower(link, Link::nvlink));
}

void launch_fused(CollectiveCall& call, RmsNormArgs args, std::size_t block_cap) {
  const std::size_t lanes = args.rows * args.tiles * kernel::warp_size;
  const std::size_t blocks = std::clamp<std::size_t>(
      divide_up(lanes * kernel::packet_payload, tuning::costs_of(call.context().topology().link).share), 1, block_cap);
  call.description.algorithm = Algorithm::push;
  call.description.blocks = static_cast<std::uint16_t>(blocks);
  args.collective.call = call.description.pack();
  call.submit({RmsNormKernels::reducing_id<kernel::AllReduceRmsNormPush>(call.description.type(), ReduceOp::sum,
                                                                         call.context().size()),
               &args, sizeof(args), exec::Ordering::collective, static_cast<int>(blocks),
               tuning::threads_for(divide_up(lanes, blocks))});
}

template <kernel::RowAlignment alignment>
kernel::KernelId norm_kernel(DataType type) {
  return visit_basic(type, []<class T>() { return RmsNormKernels::id_or_null<kernel::RmsNorm<T, alignment>>(); });
}

void launch_norm(const CollectiveCall& call, const RmsNormArgs& args, std::size_t block_cap) {
  std::uintptr_t starts = args.row_bytes;
  for (const std::byte* array :
       std::initializer_list<const std::byte*>{args.residual, args.weight, args.new_residual, args.collective.output})
    starts |= reinterpret_cast<std::uintptr_t>(array);
  const kernel::KernelId kernel = starts % kernel::packet_payload == 0
                                      ? norm_kernel<kernel::RowAlignment::whole>(call.description.type())
                                      : norm_kernel<kernel::RowAlignment::any>(call.description.type());
  // On a GPU this is computing like any other, and waits for no peer, so the cap on blocks is not for it.
  const auto& gpu = call.context().topology().gpu;
  const std::size_t most_blocks = gpu ? 4 * static_cast<std::size_t>(gpu->multiprocessors) : block_cap;
  const std::size_t threads = std::min<std::size_t>(std::size_t{args.tiles} * kernel::warp_size, kernel::block_threads);
  call.submit({kernel, &args, sizeof(args), exec::Ordering::stream,
               static_cast<int>(std::clamp<std::size_t>(args.rows, 1, most_blocks)), static_cast<int>(threads)});
}

}  // namespace

void all_reduce_rms_norm(Communicator& comm, const RmsNormArrays& arrays, StreamRef stream,
                         const RmsNormOptions& options) {
  CollectiveCall call(Operation::all_reduce_rms_norm, comm, stream);
  const std::size_t block_cap = call.check_options(Operation::all_reduce, options.algorithm, options.max_blocks);
  const RmsNormArgs args = check_norm_arrays(call, arrays, options.eps);
  const AllReduceOptions reducing{.algorithm = options.algorithm, .max_blocks = options.max_blocks};
  if (!call.spans_machines()) {
    const Algorithm planned = ops::plan_all_reduce(call, arrays.input, arrays.output, reducing).algorithm;
    if (fuses(call, args, options.algorithm, planned, block_cap)) return launch_fused(call, args, block_cap);
  }
  exec::Schedule schedule;
  call.recording = &schedule;
  ops::all_reduce(call, arrays.input, arrays.output, reducing);
  launch_norm(call, args, block_cap);
  call.launch(std::move(schedule));
}

}  // namespace peerheap
