#include "ops/reduce_scatter/reduce_scatter.hpp"
#include "ops/common/shards.hpp"
#include "ops/common/shares.hpp"
#include "ops/reduce_scatter/internode.hpp"
#include "ops/reduce_scatter/kernels.hpp"

namespace peerheap {

ops::Choice ops::reduce_scatter(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                                const ReduceScatterOptions& options) {
  using kernel::ReduceScatterKernels;
  const std::size_t block_cap = call.check_options(Operation::reduce_scatter, options.algorithm, options.max_blocks);
  const DataType type = input.type();
  call.check_reduction(type, options.op);
  const auto self = static_cast<int>(call.self());
  const int ranks = call.context().size();
  const Checked in = call.check_array("input", input);
  const ShardSizes shards = ShardSizes::of(call, "input", input, options.counts);
  const std::size_t longest = shards.longest;
  const Checked out = call.check_sized("output", output, shards.bytes(self) / size_of(type), type);
  call.check_apart_or_at("output", out, "input", in, shards.start(self));
  if (!shards.equal && options.algorithm == Algorithm::push)
    call.refuse("it has no algorithm push for shards that differ");

  call.describe(input);
  call.description.op = options.op;
  if (call.spans_machines()) return internode::reduce_scatter(call, in, out, shards, options.max_blocks);

  const Algorithm wanted = call.tuned(options.algorithm, Operation::reduce_scatter, in.identity != 0, longest);
  ExchangeProblem problem = exchange_problem(call, longest, in, wanted, block_cap);
  problem.can_push = shards.equal;
  problem.reduces = true;
  if (!shards.equal && wanted == Algorithm::push) problem.algorithm = Algorithm::automatic;  // from the tuning file
  const ExchangePlan plan = plan_exchange(problem);
  Call& description = call.description;
  description.algorithm = plan.algorithm;
  description.input = in.identity;

  if (plan.algorithm == Algorithm::pipelined) {
    description.blocks = static_cast<std::uint16_t>(plan.blocks);
    const kernel::PipelinedReduceArgs args{call.for_kernel(out),
                                           in.data,
                                           plan.pipeline,
                                           {options.op, type},
                                           kernel::PipelinedReduceArgs::Receivers::owner,
                                           0,
                                           shards.for_kernel()};
    call.submit({ReduceScatterKernels::reducing_id<kernel::PipelinedReduce>(type, options.op, ranks), &args,
                 sizeof(args), exec::Ordering::collective, plan.blocks, plan.threads});
    return {plan.algorithm, plan.blocks, plan.bytes_sent};
  }
  if (plan.algorithm == Algorithm::one_shot) {
    description.blocks = static_cast<std::uint16_t>(plan.blocks);
    const kernel::ReduceScatterArgs args{call.for_kernel(out), in.data, in.stride, plan.rounds, {options.op, type},
                                         shards.for_kernel()};
    call.submit({ReduceScatterKernels::reducing_id<kernel::ReduceScatter>(type, options.op, ranks), &args, sizeof(args),
                 exec::Ordering::collective, plan.blocks, plan.threads});
    return {plan.algorithm, plan.blocks, plan.bytes_sent};
  }

  // A thread has the same place in every shard, so the work is cut up as for an all-reduce of one.
  const Shares cut = Shares::of(longest, 1, problem.inbox_slot / 2, block_cap, tuning::costs_of(problem.link).share);
  if (longest > cut.bytes * kernel::share_count_limit) call.refuse("the message needs a larger workspace_bytes");
  description.blocks = static_cast<std::uint16_t>(cut.blocks);
  const kernel::AllReduceArgs args{.collective = call.for_kernel(out),
                                   .input = in.data,
                                   .input_stride = longest,
                                   .output_stride = 0,
                                   .share = cut.bytes,
                                   .whole_shares = cut.whole,
                                   .last_share = cut.last,
                                   .arithmetic = {options.op, type},
                                   .receives = true,
                                   .receivers = call.all_but(self)};
  call.submit({ReduceScatterKernels::reducing_id<kernel::ReduceScatterPush>(type, options.op, ranks), &args,
               sizeof(args), exec::Ordering::collective, cut.blocks,
               tuning::threads_for(cut.bytes / kernel::packet_payload), static_cast<std::uint32_t>(cut.launches)});
  return {plan.algorithm, cut.blocks, plan.bytes_sent};
}

void reduce_scatter(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream,
                    const ReduceScatterOptions& options) {
  ops::CollectiveCall call(Operation::reduce_scatter, comm, stream);
  ops::reduce_scatter(call, as_numbers(input), as_numbers(output), options);
}

}  // namespace peerheap
