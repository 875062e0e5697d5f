// A rank copies piece k of each peer's rows into that peer's staging area and enters barrier k, and the peer then
// reduces it. A rank enters barrier k + 1 only once it has reduced piece k, and piece k + 2 is sent after that barrier.
#include "kernel/kernels.hpp"
#include "ops/common/shards.hpp"
#include "ops/overlap/copy_pipeline.hpp"
#include "ops/reduce_scatter/kernels.hpp"

namespace peerheap::ops {

Mark reduce_scatter_by_copies(CopyEnginePipeline& pipeline, const Sharding& sharding, const std::byte* input,
                              std::byte* output, const std::vector<Box>& bands, const Produce& produce) {
  using exec::StreamSlot;
  const CollectiveCall& call = pipeline.call;
  const std::size_t self = call.self();
  const ReduceOp op = call.description.op;
  const auto* const kernel =
      kernel::CommonKernels::reducing_id<kernel::ReduceSlabs>(call.description.type(), op, call.context().size());

  // More reads from host memory than fill the link would starve the copies that go the other way.
  const int most_blocks = call.context().workspace().in_host_memory && call.context().topology().gpu
                              ? std::max(8 / call.context().topology().neighbours.on_gpu, 1)
                              : kernel::block_limit;

  pipeline.meet();
  std::size_t number = 0;
  Mark reduced = exec::Schedule::none;
  std::vector<Mark> made(call.ranks());
  for (const Box& band : bands) {
    for (const std::size_t peer : pipeline.peers()) made[peer] = produce(peer, band);
    made[self] = produce(self, band);
    for (const Box& piece : sharding.pieces(band, pipeline.slot_bytes())) {
      for (const std::size_t peer : pipeline.peers()) {
        const Box part = piece.within(sharding.shard_pitch(peer));
        if (part.empty()) continue;
        pipeline.schedule.add(exec::Copy{pipeline.slot(number, peer, self), input + sharding.in_whole(peer, part),
                                         part.length, part.slabs, staged_pitch(piece), sharding.whole_pitch()},
                              StreamSlot::side, {made[peer]});
      }
      const Mark met = pipeline.meet(reduced);
      if (const Box own = piece.within(sharding.shard_pitch(self)); !own.empty()) {
        const kernel::ReduceSlabsArgs args{.workspace = call.context().workspace(),
                                           .received = pipeline.slot(number, self),
                                           .received_stride = pipeline.slot_bytes(),
                                           .own = input + sharding.in_whole(self, own),
                                           .output = output + sharding.in_shard(self, own),
                                           .received_pitch = staged_pitch(piece),
                                           .own_pitch = sharding.whole_pitch(),
                                           .output_pitch = sharding.shard_pitch(self),
                                           .slabs = {own.slabs, own.length},
                                           .arithmetic = {op, call.description.type()}};
        const int blocks = std::min(call.context().copy_blocks(own.slabs * own.length), most_blocks);
        reduced = pipeline.schedule.add(
            exec::Launch{kernel, &args, sizeof(args), exec::Ordering::stream, blocks, kernel::block_threads},
            StreamSlot::second_side, {met, made[self]});
      }
      ++number;
    }
  }
  return pipeline.close(reduced);
}

void reduce_scatter_by_kernels(CollectiveCall& call, exec::Schedule& schedule, const Sharding& sharding,
                               const std::byte* input, const Checked& output, const std::vector<Box>& bands,
                               const Produce& produce) {
  constexpr std::size_t block_cap = std::size_t{2} * exec::multiprocessors_for_copies;
  kernel::PipelinedReduceArgs args{call.for_kernel(output),
                                   input,
                                   {},
                                   {call.description.op, call.description.type()},
                                   kernel::PipelinedReduceArgs::Receivers::owner,
                                   0,
                                   {}};
  for (std::size_t rank = 0; rank <= call.ranks(); ++rank)
    args.shards.start[rank] = sharding.starts[rank] * sharding.row_bytes;
  const auto* const kernel = kernel::ReduceScatterKernels::reducing_id<kernel::PipelinedReduce>(
      args.arithmetic.type, args.arithmetic.op, call.context().size());

  for (const Box& band : bands) {
    Mark made = exec::Schedule::none;
    for (std::size_t rank = 0; rank < call.ranks(); ++rank) {
      if (const Mark mark = produce(rank, band); mark != exec::Schedule::none) made = mark;
    }
    args.window = {band.begin * sharding.row_bytes, band.length * sharding.row_bytes};
    const ExchangePlan plan =
        plan_exchange(exchange_problem(call, args.window.bytes, output, Algorithm::pipelined,
                                       std::min(block_cap, static_cast<std::size_t>(call.context().block_cap(0)))));
    args.pipeline = plan.pipeline;
    const std::uint32_t piece = &band == &bands.back() ? 1 : 0;  // only the last counts the collective as done
    schedule.add(exec::Launch{kernel, &args, sizeof(args), exec::Ordering::collective, plan.blocks, plan.threads, 2,
                              piece, piece + 1},
                 exec::StreamSlot::side, {made});
  }
}

}  // namespace peerheap::ops
