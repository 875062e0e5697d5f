#include "kernel/reduce_args.hpp"

#include "ops/all_reduce/all_reduce.hpp"
#include "ops/all_reduce/internode.hpp"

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

struct Prepared {
  Checked input;
  Checked output;
  const ops::AllReduceSchedule* schedule = nullptr;  // good until this thread plans another call
};

/// Without an `output`, this rank only contributes. Peers reach the arrays directly only if all get the result.
[[gnu::always_inline]] inline Prepared prepare(const CollectiveCall& call, const ConstArrayRef& input,
                                               const ArrayRef* output, const AllReduceOptions& options, bool for_all) {
  const std::size_t block_cap = call.check_options(Operation::all_reduce, options.algorithm, options.max_blocks);
  call.check_reduction(input.type(), options.op);
  if (!is_known(options.order)) call.refuse("order is not one of ReduceOrder");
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
  const ops::AllReduceSchedule& chosen = schedule(
      {.bytes = in.bytes,
       .ranks = call.ranks(),
       .block_cap = block_cap,
       .inbox_slot = context.workspace().inbox_slot,
       .staging_slot = context.workspace().staging_slot,
       .direct = direct(in) && direct(out),
       .link = context.topology().link,
       .algorithm = call.tuned(options.algorithm, Operation::all_reduce, direct(in) && direct(out), in.bytes)});
  if (in.bytes > chosen.share * kernel::share_count_limit) call.refuse("the message needs a larger workspace_bytes");
  prepared.schedule = &chosen;
  return prepared;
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
  const kernel::RankMask wanting = root ? kernel::RankMask{1} << *root : call.everyone();
  const kernel::AllReduceArgs args{.collective = call.for_kernel(out),
                                   .input = in.data,
                                   .input_stride = in.stride,
                                   .output_stride = out.stride,
                                   .share = schedule.share,
                                   .whole_shares = schedule.whole_shares,
                                   .last_share = schedule.last_share,
                                   .op = op,
                                   .receives = kernel::has(wanting, self),
                                   .receivers = wanting & call.all_but(self)};
  call.submit({.kernel = schedule.kernel(input.type(), op, call.context().size()),
               .args = &args,
               .args_bytes = sizeof(args),
               .ordering = exec::Ordering::collective,
               .blocks = plan.blocks,
               .threads = schedule.threads,
               .pieces = static_cast<std::uint32_t>(plan.launches)});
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
  return {plan.algorithm, plan.blocks, prepared.input.bytes * (plan.algorithm == Algorithm::push ? 2 : 1)};
}

AllReducePlan plan_all_reduce(const Communicator& comm, ConstArrayRef input, ArrayRef output,
                              const AllReduceOptions& options) {
  CollectiveCall call(Operation::all_reduce, comm, {});
  return ops::plan_all_reduce(call, input, output, options);
}

void all_reduce(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream,
                const AllReduceOptions& options) {
  CollectiveCall call(Operation::all_reduce, comm, stream);
  ops::all_reduce(call, input, output, options);
}

void reduce(Communicator& comm, ConstArrayRef input, ArrayRef output, int root, StreamRef stream,
            const AllReduceOptions& options) {
  CollectiveCall call(Operation::reduce, comm, stream);
  ops::reduce(call, input, output, root, options);
}

}  // namespace peerheap
