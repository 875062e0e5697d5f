// A plan's calls: the checks of their arrays, and their launches.
#include "ops/common/hierarchical.hpp"
#include "ops/experts/kernels.hpp"
#include "ops/experts/plan.hpp"

namespace peerheap::detail {
namespace {

using kernel::experts::Kind;
using NamedArrays = std::initializer_list<std::pair<const char*, ops::Checked>>;

/// What is written must overlap nothing.
void check_all_apart(const ops::CollectiveCall& call, NamedArrays written, NamedArrays read) {
  for (const auto* one = written.begin(); one != written.end(); ++one) {
    for (const auto* other = one + 1; other != written.end(); ++other)
      call.check_apart(one->first, one->second, other->first, other->second);
    for (const auto& [name, array] : read) call.check_apart(one->first, one->second, name, array);
  }
}

/// For an array that the kernel reads or writes by its elements.
ops::Checked check_numbers(const ops::CollectiveCall& call, const char* name, const ConstArrayRef& array,
                           std::size_t count, DataType type) {
  const ops::Checked checked = call.check_sized(name, array, count, type);
  if (count != 0) call.check_aligned(name, checked.data, size_of(type));
  return checked;
}

template <template <class, bool> class Kernel>
kernel::KernelId expert_kernel(DataType type, bool whole) {
  using kernel::ExpertKernels;
  return visit_basic(type, [&]<class T>() {
    return whole ? ExpertKernels::id_or_null<Kernel<T, true>>() : ExpertKernels::id_or_null<Kernel<T, false>>();
  });
}

}  // namespace

std::uint32_t ExpertPlan::count_tokens(const ops::CollectiveCall& call, const char* name,
                                       const ConstArrayRef& rows) const {
  const std::size_t tokens = rows.count() / options_.hidden;
  if (rows.count() % options_.hidden != 0)
    call.refuse(name, " has ", rows.count(), " elements, which are not whole rows of ", options_.hidden);
  if (tokens > options_.max_tokens) {
    call.refuse("rank ", args_.inboxes.self, " has ", tokens, " tokens and max_tokens is ", options_.max_tokens,
                ", so there is no room from token ", options_.max_tokens, " on");
  }
  return static_cast<std::uint32_t>(tokens);
}

ops::Checked ExpertPlan::check_weights(const ops::CollectiveCall& call, const std::optional<ConstArrayRef>& weights,
                                       kernel::experts::Args& args) const {
  if (!weights) return {nullptr, 0};
  args.has_weights = true;
  args.weights_are_float32 = weights->type() != options_.type;
  const ops::Checked checked = check_numbers(call, "weights", *weights, std::size_t{args.tokens} * args.top_k,
                                             args.weights_are_float32 ? DataType::float32 : options_.type);
  args.weights = checked.data;
  return checked;
}

void ExpertPlan::run(const DispatchArrays& arrays, ops::Half half, StreamRef stream) {
  ops::CollectiveCall call(Operation::experts_dispatch, Context::usable(*context_), stream);
  const Routed& routed = arrays.routed;
  kernel::experts::Args args = args_;
  args.tokens = count_tokens(call, "the input", arrays.input);
  args.ids_are_int64 = arrays.expert_ids.type() != DataType::int32;
  if (options_.fp8 && arrays.weights) call.refuse("a plan with fp8 takes no weights here");

  const std::size_t values = rows() * options_.hidden;
  const auto input = call.check_sized("the input", arrays.input, arrays.input.count(), options_.type);
  const auto ids = check_numbers(call, "expert_ids", arrays.expert_ids, std::size_t{args.tokens} * args.top_k,
                                 args.ids_are_int64 ? DataType::int64 : DataType::int32);
  const auto weights = check_weights(call, arrays.weights, args);
  const auto tokens = call.check_sized("tokens", as_numbers(routed.tokens), values,
                                       options_.fp8 ? DataType::float8_e4m3fn : options_.type);
  const auto offsets = check_numbers(call, "offsets", routed.offsets, local_experts(), DataType::int32);
  const auto counts = check_numbers(call, "counts", routed.counts, local_experts(), DataType::int32);
  const auto route = check_numbers(call, "route", routed.route, route_size(), DataType::int32);
  const auto scales = options_.fp8 ? check_numbers(call, "scales", routed.scales, values / kernel::experts::scale_group,
                                                   DataType::float32)
                                   : ops::Checked{nullptr, 0};
  check_all_apart(call,
                  {{"tokens", tokens}, {"offsets", offsets}, {"counts", counts}, {"route", route}, {"scales", scales}},
                  {{"the input", input}, {"expert_ids", ids}, {"weights", weights}});
  args.input = input.data;
  args.ids = ids.data;
  args.route = reinterpret_cast<std::int32_t*>(route.data);
  args.offsets = reinterpret_cast<std::int32_t*>(offsets.data);
  args.counts = reinterpret_cast<std::int32_t*>(counts.data);
  args.scales = reinterpret_cast<float*>(scales.data);
  call.description.channel = args.has_weights ? 1 : 0;
  launch(call, args, half, tokens);
}

void ExpertPlan::run(const CombineArrays& arrays, ops::Half half, StreamRef stream) {
  ops::CollectiveCall call(Operation::experts_combine, Context::usable(*context_), stream);
  kernel::experts::Args args = args_;
  args.tokens = count_tokens(call, "the output", arrays.output);

  const auto input =
      call.check_sized("the experts' output", arrays.expert_output, rows() * options_.hidden, options_.type);
  const auto route = check_numbers(call, "route", arrays.route, route_size(), DataType::int32);
  const auto weights = check_weights(call, arrays.weights, args);
  const auto output = call.check_sized("the output", arrays.output, arrays.output.count(), options_.type);
  const auto parts = arrays.parts
                         ? call.check_sized("parts", *arrays.parts, arrays.output.count() * args.top_k, options_.type)
                         : ops::Checked{nullptr, 0};
  check_all_apart(call, {{"the output", output}, {"parts", parts}},
                  {{"the experts' output", input}, {"route", route}, {"weights", weights}});
  args.input = input.data;
  args.route = reinterpret_cast<std::int32_t*>(route.data);
  args.parts = parts.data;
  launch(call, args, half, output);
}

/// Only the GPU knows how much a slot holds, so NCCL sends all of it.
std::vector<nccl::Transfer> ExpertPlan::far_transfers(Kind kind) const {
  const kernel::experts::Inboxes& inboxes = args_.inboxes;
  const std::size_t data =
      kind == Kind::dispatch ? inboxes.token_slot_bytes : options_.max_tokens * args_.top_k * args_.row_pitch;
  const std::size_t bytes = (blocks_ * inboxes.control_bytes) + data;
  const kernel::Grid first_block{0, static_cast<int>(blocks_), 0, 1};
  std::vector<nccl::Transfer> transfers;
  for (std::uint32_t rank = 0; rank < args_.ranks; ++rank) {
    const auto peer = static_cast<int>(rank);
    if (!kernel::has(inboxes.far, peer)) continue;
    transfers.push_back({peer, inboxes.slot(kind, first_block, inboxes.self, rank).control, bytes, true});
    transfers.push_back({peer, inboxes.slot(kind, first_block, rank, inboxes.self).control, bytes, false});
  }
  return transfers;
}

void ExpertPlan::launch(ops::CollectiveCall& call, kernel::experts::Args args, ops::Half half,
                        const ops::Checked& output) {
  using ops::Half;
  const Kind kind = call.description.operation == Operation::experts_dispatch ? Kind::dispatch : Kind::combine;
  const auto address = [](const void* array) { return reinterpret_cast<std::uintptr_t>(array); };
  halves_.check_turn(call, half, "a call");
  const std::array<std::uintptr_t, 4> given{call.description.pack().word[0], args.tokens, address(args.route),
                                            kind == Kind::combine ? address(args.input) : 0};
  if (half == Half::end && given != begun_with_)
    call.refuse("this is not the call that the plan has begun, with the same arrays");
  call.description.element = element_of(options_.type);
  call.description.output = number_;

  const std::size_t row_bytes = options_.hidden * size_of(options_.type);
  const bool whole = (row_bytes | address(args.input) | address(output.data) | address(args.parts)) % 16 == 0;
  const kernel::KernelId kernel = kind == Kind::dispatch
                                      ? expert_kernel<kernel::experts::Dispatch>(options_.type, whole)
                                      : expert_kernel<kernel::experts::Combine>(options_.type, whole);
  const auto launch_of = [&](const ops::CollectiveCall& part, bool sends, bool receives) {
    args.collective = part.for_kernel(output);
    args.sends = sends;
    args.receives = receives;
    return exec::Launch{
        kernel, &args, sizeof(args), exec::Ordering::collective, static_cast<int>(blocks_), kernel::block_threads};
  };

  if (!call.spans_machines() || half == Half::begin) {
    call.submit(launch_of(call, half != Half::end, half != Half::begin));
  } else {
    ops::internode::Hierarchical steps(call, static_cast<int>(blocks_));
    if (half == Half::both) steps.schedule.add(launch_of(steps.step(), true, false));
    steps.send(far_transfers(kind));
    const ops::CollectiveCall last = steps.step(/*is_last=*/true);
    last.submit(launch_of(last, false, true));
    steps.finish(output);
  }
  halves_.note(call, half);
  begun_with_ = given;
}

}  // namespace peerheap::detail
