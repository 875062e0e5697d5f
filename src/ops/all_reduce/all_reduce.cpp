#include "kernel/reduce_args.hpp"

#include "ops/all_reduce/all_reduce.hpp"
#include "ops/all_reduce/internode.hpp"
#include "ops/all_reduce/ring.hpp"
#include "ops/reduce_scatter/pipelined.hpp"

namespace peerheap {
namespace {

using ops::Checked;
using ops::CollectiveCall;

/// Programs repeat one call, and on the CPU planning it costs as much as running it.
const ops::AllReduceSchedule& schedule(const ops::AllReduceProblem& problem) {
  thread_local std::pair<ops::AllReduceProblem, ops::AllReduceSchedule> last{};
  if (last.first != problem) last = {problem, ops::schedule_all_reduce(problem)};
  return last.second;
}

/// A ring's partial sums have the array's type, and in float16 they can overflow where their average does not. In
/// 8-bit floats they would keep next to no precision.
bool may_reorder(const AllReduceOptions& options, DataType type) {
  return options.order == ReduceOrder::any && options.algorithm == Algorithm::automatic &&
         (!is_floating(type) || size_of(type) > 1) && (type != DataType::float16 || options.op != ReduceOp::average);
}

struct Prepared {
  Checked input;
  Checked output;
  const ops::AllReduceSchedule* schedule = nullptr;  // good until this thread plans another call
};

/// Without an `output`, this rank only contributes. Peers reach the arrays directly only if all get the result.
[[gnu::always_inline]] inline Prepared prepare(const CollectiveCall& call, const ConstArrayRef& input,
                                               const ArrayRef* output, const AllReduceOptions& options, bool for_all) {
  if (!is_known(options.order)) call.refuse("order is not one of ReduceOrder");
  const std::size_t block_cap =
      call.check_options(Operation::all_reduce, options.algorithm, options.max_blocks, ReduceOrder::any);
  if (!accepts(Operation::all_reduce, options.algorithm, options.order))
    call.refuse("algorithm ", to_string(options.algorithm),
                " does not combine the ranks in order, so order must be any");
  call.check_reduction(input.type(), options.op);
  if (output != nullptr) call.check_same_shape("input", input, "output", *output);
  // Made in place: copying what has just been stored stalls the CPU, which a small call feels.
  Prepared prepared{call.check_array("input", input), output == nullptr || output->data() == input.data()
                                                          ? prepared.input
                                                          : call.check_array("output", *output)};
  const Checked& in = prepared.input;
  Checked& out = prepared.output;
  call.check_no_partial_overlap(in.data, out.data, in.bytes);
  if (!for_all) out = {out.data, output != nullptr ? out.bytes : 0};

  const detail::Context& context = call.context();
  const auto direct = [](const Checked& array) { return array.identity != 0 && array.identity % 16 == 0; };
  const ops::AllReduceSchedule& chosen =
      schedule({.bytes = in.bytes,
                .ranks = call.ranks(),
                .block_cap = block_cap,
                .inbox_slot = context.workspace().inbox_slot,
                .staging_slot = context.workspace().staging_slot,
                .direct = direct(in) && direct(out),
                .readable = for_all && direct(in) && in.data != out.data,
                .link = context.topology().link,
                .speed = context.topology().speed,
                .algorithm = call.tuned(options.algorithm, Operation::all_reduce, direct(in) && direct(out), in.bytes),
                .may_reorder = may_reorder(options, input.type()),
                .to_root = !for_all});
  const auto* pieces = std::get_if<ops::Pieces>(&chosen.cut);
  if (pieces != nullptr && in.bytes > pieces->share * kernel::share_count_limit)
    call.refuse("the message needs a larger workspace_bytes");
  prepared.schedule = &chosen;
  return prepared;
}

template <class Args>
void launch(const CollectiveCall& call, const ops::AllReduceSchedule& schedule, DataType type, const Args& args) {
  call.submit({.kernel = schedule.kernel(type, args.arithmetic.op, call.context().size()),
               .args = &args,
               .args_bytes = sizeof(args),
               .ordering = exec::Ordering::collective,
               .blocks = schedule.plan.blocks,
               .threads = schedule.threads,
               .pieces = static_cast<std::uint32_t>(schedule.plan.launches)});
}

void launch_pipeline(const CollectiveCall& call, DataType type, ReduceOp op, const Prepared& prepared,
                     std::optional<int> root) {
  const auto& [in, out, schedule] = prepared;
  const auto [slice, pipeline] = std::get<ops::Slices>(schedule->cut);
  if (schedule->plan.algorithm == Algorithm::ring) {
    const bool receives = !root || *root == call.context().rank();
    launch(call, *schedule, type,
           kernel::RingArgs{call.for_kernel(out), in.data, in.bytes, slice, pipeline, {op, type}, receives});
    return;
  }
  using Receivers = kernel::PipelinedReduceArgs::Receivers;
  const bool root_owns_all = root && call.ranks() <= 2;
  const Receivers to_root = root_owns_all ? Receivers::owner : Receivers::root;
  kernel::PipelinedReduceArgs args{call.for_kernel(out), in.data, pipeline, {op, type}, root ? to_root : Receivers::all,
                                   root.value_or(0),     {}};
  for (int rank = 0; rank < call.context().size(); ++rank) {
    const bool owns_a_slice = (rank == root) == root_owns_all;
    args.shards.start[rank + 1] = std::min(args.shards.start[rank] + (owns_a_slice ? slice : 0), in.bytes);
  }
  launch(call, *schedule, type, args);
}

[[gnu::always_inline]] inline void submit(CollectiveCall& call, const ConstArrayRef& input, ReduceOp op,
                                          const Prepared& prepared, std::optional<int> root) {
  const auto& [in, out, chosen] = prepared;
  const ops::AllReduceSchedule& schedule = *chosen;
  const AllReducePlan& plan = schedule.plan;
  const int self = call.context().rank();
  runtime::Call& description = call.description;
  call.describe(input);
  description.op = op;
  description.algorithm = plan.algorithm;
  description.blocks = static_cast<std::uint16_t>(plan.blocks);
  description.input = root ? 0 : in.identity;
  description.output = out.identity;
  const auto* pieces = std::get_if<ops::Pieces>(&schedule.cut);
  if (pieces == nullptr) return launch_pipeline(call, input.type(), op, prepared, root);
  const kernel::RankMask wanting = root ? kernel::RankMask{1} << *root : call.everyone();
  const kernel::AllReduceArgs args{.collective = call.for_kernel(out),
                                   .input = in.data,
                                   .input_stride = in.stride,
                                   .output_stride = plan.algorithm == Algorithm::two_shot ? out.stride : 0,
                                   .share = pieces->share,
                                   .whole_shares = pieces->whole_shares,
                                   .last_share = pieces->last_share,
                                   .arithmetic = {op, input.type()},
                                   .receives = kernel::has(wanting, self),
                                   .receivers = wanting & call.all_but(self)};
  launch(call, schedule, input.type(), args);
}

ops::Choice submit_internode(CollectiveCall& call, const ConstArrayRef& input, const AllReduceOptions& options,
                             const Prepared& prepared, std::optional<int> root) {
  call.describe(input);
  call.description.op = options.op;
  call.description.output = 0;
  return root ? ops::internode::reduce(call, prepared.input, prepared.output, *root, options.max_blocks)
              : ops::internode::all_reduce(call, prepared.input, prepared.output, options.max_blocks);
}

}  // namespace

AllReducePlan ops::plan_all_reduce(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                                   const AllReduceOptions& options) {
  const Prepared prepared = prepare(call, input, &output, options, true);
  if (!call.spans_machines()) return prepared.schedule->plan;
  exec::Schedule unused;
  call.recording = &unused;
  const Choice choice = submit_internode(call, input, options, prepared, std::nullopt);
  call.recording = nullptr;
  const auto launches = std::ranges::count_if(
      unused.entries(), [](const auto& entry) { return !std::holds_alternative<exec::Copy>(entry.task); });
  return {choice.algorithm, choice.blocks, true, static_cast<std::size_t>(launches), choice.bytes_sent};
}

void ops::all_reduce(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                     const AllReduceOptions& options) {
  const Prepared prepared = prepare(call, input, &output, options, true);
  if (call.spans_machines()) return (void)submit_internode(call, input, options, prepared, std::nullopt);
  submit(call, input, options.op, prepared, std::nullopt);
}

ops::Choice ops::reduce(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output, int root,
                        const AllReduceOptions& options) {
  call.check_root(root);
  const Prepared prepared =
      prepare(call, input, call.self() == static_cast<std::size_t>(root) ? &output : nullptr, options, false);
  if (call.spans_machines()) return submit_internode(call, input, options, prepared, root);
  const AllReducePlan plan = prepared.schedule->plan;
  submit(call, input, options.op, prepared, root);
  if (plan.algorithm == Algorithm::ring) return {plan.algorithm, plan.blocks, plan.bytes_sent};
  return {plan.algorithm, plan.blocks, prepared.input.bytes * (plan.algorithm == Algorithm::push ? 2 : 1)};
}

AllReducePlan plan_all_reduce(const Communicator& comm, ConstArrayRef input, ArrayRef output,
                              const AllReduceOptions& options) {
  CollectiveCall call(Operation::all_reduce, comm, {});
  return ops::plan_all_reduce(call, as_numbers(input), as_numbers(output), options);
}

void all_reduce(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream,
                const AllReduceOptions& options) {
  CollectiveCall call(Operation::all_reduce, comm, stream);
  ops::all_reduce(call, as_numbers(input), as_numbers(output), options);
}

void reduce(Communicator& comm, ConstArrayRef input, ArrayRef output, int root, StreamRef stream,
            const AllReduceOptions& options) {
  CollectiveCall call(Operation::reduce, comm, stream);
  ops::reduce(call, as_numbers(input), as_numbers(output), root, options);
}

}  // namespace peerheap
