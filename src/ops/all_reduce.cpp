#include "ops/all_reduce.hpp"

#include "ops/all_reduce_plan.hpp"
#include "ops/call.hpp"
#include "ops/invocation.hpp"
#include "ops/range.hpp"
#include "protocol/catalog.hpp"

namespace peerheap {
namespace {

using ops::Checked;
using ops::Invocation;

std::size_t kernel_for(const AllReducePlan& plan, DataType type, ReduceOp op, int ranks) {
  using namespace protocol;
  if (plan.algorithm == Algorithm::push) return reducing_kernel_id<AllReducePush>(type, op, ranks);
  if (plan.algorithm == Algorithm::one_shot) return reducing_kernel_id<AllReduceOneShot>(type, op, ranks);
  return plan.staged ? reducing_kernel_id<AllReduceTwoShotStaged>(type, op, ranks)
                     : reducing_kernel_id<AllReduceTwoShot>(type, op, ranks);
}

/// Programs repeat one call, and on the CPU planning it costs as much as running it.
const ops::AllReduceSchedule& schedule(const ops::AllReduceProblem& problem) {
  thread_local std::pair<ops::AllReduceProblem, ops::AllReduceSchedule> last{};
  if (last.first != problem) last = {problem, ops::schedule_all_reduce(problem)};
  return last.second;
}

struct Prepared {
  Checked input;
  Checked output;
  const ops::AllReduceSchedule& schedule;  // good until this thread plans another call
};

[[gnu::always_inline]] inline Prepared prepare(const Invocation& call, const ConstArrayRef& input,
                                               const ConstArrayRef& output, const AllReduceOptions& options) {
  if (options.op > ReduceOp::product) call.refuse("op is not one of ReduceOp");
  if (options.order > ReduceOrder::any) call.refuse("order is not one of ReduceOrder");
  if (options.algorithm > Algorithm::two_shot) call.refuse("algorithm is not one of Algorithm");
  if (options.max_blocks < 0) call.refuse("max_blocks is ", options.max_blocks, ", and cannot be negative");
  if (input.type() == DataType::byte) call.refuse("input must be float16, bfloat16, float32, float64, int32 or int64");
  call.check_same_shape("input", input, "output", output);
  const Checked in = call.check_array("input", input);
  const Checked out = output.data() == input.data() ? in : call.check_array("output", output);
  call.check_no_partial_overlap(in.data, out.data, in.bytes);

  const detail::Context& context = call.context();
  const auto direct = [](const Checked& array) { return array.identity != 0 && array.identity % 16 == 0; };
  const ops::AllReduceSchedule& chosen =
      schedule({.bytes = in.bytes,
                .ranks = static_cast<std::size_t>(context.size()),
                .block_cap = static_cast<std::size_t>(context.block_cap(options.max_blocks)),
                .inbox_slot = context.workspace().inbox_slot,
                .staging_slot = context.workspace().staging_slot,
                .direct = direct(in) && direct(out),
                .link = context.site().link,
                .algorithm = options.algorithm});
  if (in.bytes > chosen.share * protocol::share_count_limit) call.refuse("the message needs a larger workspace_bytes");
  return {in, out, chosen};
}

}  // namespace

AllReducePlan plan_all_reduce(const Communicator& comm, ConstArrayRef input, ArrayRef output,
                              const AllReduceOptions& options) {
  return prepare(Invocation("all_reduce", comm, {}), input, output, options).schedule.plan;
}

void all_reduce(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream,
                const AllReduceOptions& options) {
  ops::all_reduce(comm, input, output, stream, options, 0);
}

void ops::all_reduce(Communicator& comm, const ConstArrayRef& input, const ArrayRef& output, StreamRef stream,
                     const AllReduceOptions& options, std::uint32_t layout) {
  const ProfilerRange range("all_reduce");
  const Invocation call("all_reduce", comm, stream);
  const auto& [in, out, schedule] = prepare(call, input, output, options);
  const AllReducePlan& plan = schedule.plan;
  const ops::Call description{.operation = ops::Operation::all_reduce,
                              .type = input.type(),
                              .op = options.op,
                              .algorithm = plan.algorithm,
                              .blocks = static_cast<std::uint16_t>(plan.blocks),
                              .count = input.count() & Call::count_mask,
                              .layout = layout & Call::layout_mask,
                              .input = in.identity,
                              .output = out.identity};
  const protocol::AllReduceArgs args{.collective = {.workspace = call.context().workspace(),
                                                    .call = description.pack(),
                                                    .output = out.data,
                                                    .nan_bytes = ops::is_floating(output.type()) ? out.bytes : 0},
                                     .input = in.data,
                                     .input_stride = in.stride,
                                     .output_stride = out.stride,
                                     .share = schedule.share,
                                     .whole_shares = schedule.whole_shares,
                                     .last_share = schedule.last_share,
                                     .op = options.op};
  call.launch({.kernel = kernel_for(plan, input.type(), options.op, comm.size()),
               .args = &args,
               .args_bytes = sizeof(args),
               .ordering = exec::Ordering::collective,
               .blocks = plan.blocks,
               .threads = schedule.threads,
               .pieces = static_cast<std::uint32_t>(plan.launches)});
}

}  // namespace peerheap
