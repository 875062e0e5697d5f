// All-gather, broadcast and all-to-all: the collectives that only copy.
#include "ops/exchange/exchange.hpp"
#include "ops/common/shards.hpp"
#include "ops/exchange/internode.hpp"
#include "ops/exchange/kernels.hpp"

namespace peerheap {
namespace ops {
namespace {

using kernel::EvenPattern;
using kernel::ExchangeKernels;
using Cell = EvenPattern::Cell;

/// The pattern, if a sender's receivers get different bytes.
const EvenPattern* if_distinct(const EvenPattern& pattern) { return pattern.same_for_all() ? nullptr : &pattern; }
const EvenPattern* if_distinct(const kernel::UnevenPattern& /*pattern*/) { return nullptr; }

/// The launches from one array into another.
class Exchanger {
 public:
  Exchanger(CollectiveCall& call, const ConstArrayRef& whole, const Checked& input, const Checked& output)
      : call_(call), input_(input), output_(output) {
    call.describe(whole);
    call.description.input = output.identity;
  }

  void keep_output_on_failure() { output_.bytes = 0; }

  [[nodiscard]] kernel::Ends ends() const { return {call_.for_kernel(output_), input_.data, output_.stride}; }

  [[nodiscard]] ExchangePlan plan(std::size_t longest, Algorithm algorithm, std::size_t block_cap,
                                  bool same_for_all = false) const {
    ExchangeProblem problem = exchange_problem(call_, longest, output_, algorithm, block_cap);
    problem.same_for_all = same_for_all;
    return plan_exchange(problem);
  }

  /// `steps_to_come` keeps the call open for as many more.
  template <class Pattern>
  Choice run(const Pattern& pattern, const ExchangePlan& plan, std::uint32_t steps_to_come = 0) {
    if (call_.description.algorithm == Algorithm::automatic) call_.description.algorithm = plan.algorithm;
    call_.description.blocks = static_cast<std::uint16_t>(plan.blocks);
    const auto submit = [&]<class Kernel>(const typename Kernel::Args& args) {
      call_.submit({ExchangeKernels::id<Kernel>(), &args, sizeof(args), exec::Ordering::collective, plan.blocks,
                    plan.threads, plan.pieces + steps_to_come, 0, plan.pieces});
    };
    if (plan.algorithm == Algorithm::push) {
      submit.template operator()<kernel::ExchangePush<Pattern>>({ends(), plan.piece_bytes, pattern});
    } else if (plan.algorithm == Algorithm::pipelined) {
      submit.template operator()<kernel::PipelinedExchange<Pattern>>({ends(), plan.pipeline, pattern});
    } else if (const EvenPattern* distinct = if_distinct(pattern)) {
      submit.template operator()<kernel::Exchange>({ends(), plan.rounds, *distinct});
    } else {
      using FanOut = kernel::FanOut<Pattern>;
      submit.template operator()<FanOut>(FanOut::Args::of(ends(), plan.rounds, pattern));
    }
    return {plan.algorithm, plan.blocks, plan.bytes_sent};
  }

 private:
  CollectiveCall& call_;
  Checked input_;
  Checked output_;
};

struct BroadcastPipeline {
  std::size_t slice;
  PipelinePlan plan;

  static BroadcastPipeline of(const ExchangeProblem& problem) {
    const std::size_t bytes = problem.longest;
    const std::size_t slice = slice_of(bytes, std::max<std::size_t>(problem.ranks - 1, 1));
    const int stages = kernel::PipelinedBroadcast::stages(static_cast<int>(problem.ranks));
    return {slice, PipelinePlan::of(problem, slice,
                                    {.stages = stages,
                                     .sent = problem.ranks > 1 ? bytes : 0,
                                     .moved = 2 * bytes * static_cast<unsigned>(stages - 1),
                                     .has_root = true})};
  }

  Choice run(CollectiveCall& call, const Exchanger& exchanger, std::size_t bytes, int root) const {
    call.description.algorithm = Algorithm::pipelined;
    call.description.blocks = static_cast<std::uint16_t>(plan.blocks);
    const kernel::PipelinedBroadcast::Args args{
        exchanger.ends().collective, exchanger.ends().input, bytes, slice, plan.pipeline, root};
    call.submit({ExchangeKernels::id<kernel::PipelinedBroadcast>(), &args, sizeof(args), exec::Ordering::collective,
                 plan.blocks, kernel::block_threads});
    return {Algorithm::pipelined, plan.blocks, plan.bytes_sent};
  }
};

Choice all_to_all_by_splits(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                            const Splits& splits, std::size_t block_cap) {
  const Checked in = call.check_array("input", input);
  const Checked out = call.check_sized("output", output, output.count(), input.type());
  const std::size_t row = splits.row_elements * scale_of(input);
  if (splits.row_elements == 0 || splits.row_elements > byte_limit / size_of(input.type()) / scale_of(input) ||
      input.count() % row != 0 || output.count() % row != 0) {
    call.refuse("input has ", input.count() / scale_of(input), " elements and output ",
                output.count() / scale_of(input), ", which are not whole rows of ", splits.row_elements);
  }
  const auto check_splits = [&](const char* name, const ConstArrayRef& array) {
    const Checked checked = call.check_sized(name, array, call.ranks(), DataType::int64);
    call.check_aligned(name, checked.data, sizeof(std::int64_t));
    call.check_apart(name, checked, "output", out);
    return checked;
  };
  const Checked sent = check_splits("the array of splits", splits.sent);
  const Checked received = splits.received.data() != nullptr || splits.received.count() != 0
                               ? check_splits("the array for the received splits", splits.received)
                               : Checked{nullptr, 0};
  call.check_apart("input", in, "output", out);
  call.check_apart("the array for the received splits", received, "that of the splits", sent);
  call.check_apart("the array for the received splits", received, "input", in);

  const Exchanger exchanger(call, {nullptr, row, input.type()}, in, out);
  const auto blocks = static_cast<int>(std::min(block_cap, blocks_for_slot(call.context().workspace().staging_slot)));
  call.description.algorithm = Algorithm::one_shot;
  call.description.blocks = static_cast<std::uint16_t>(blocks);
  const kernel::ExchangeBySplits::Args args{.ends = exchanger.ends(),
                                            .splits = reinterpret_cast<const std::int64_t*>(sent.data),
                                            .received_splits = reinterpret_cast<std::int64_t*>(received.data),
                                            .row_bytes = row * size_of(input.type()),
                                            .input_rows = input.count() / row,
                                            .output_rows = output.count() / row};
  call.submit({ExchangeKernels::id<kernel::ExchangeBySplits>(), &args, sizeof(args), exec::Ordering::collective, blocks,
               kernel::block_threads});
  return {Algorithm::one_shot, blocks, in.bytes / call.ranks() * (call.ranks() - 1)};
}

}  // namespace

Choice all_gather(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                  const AllGatherOptions& options) {
  const std::size_t block_cap = call.check_options(Operation::all_gather, options.algorithm, options.max_blocks);
  const auto self = static_cast<int>(call.self());
  const Checked out = call.check_array("output", output);
  const ShardSizes shards = ShardSizes::of(call, "output", output, options.counts);
  const std::size_t longest = shards.longest;
  const Checked in = call.check_sized("input", input, shards.bytes(self) / size_of(output.type()), output.type());
  call.check_apart_or_at("input", in, "output", out, shards.start(self));

  Exchanger exchanger(call, output, in, out);
  if (call.spans_machines()) return internode::all_gather(call, in, out, shards, options.max_blocks);
  const ExchangePlan plan =
      exchanger.plan(longest, call.tuned(options.algorithm, Operation::all_gather, out.identity != 0, longest),
                     block_cap, /*same_for_all=*/true);
  if (!shards.equal) return exchanger.run(kernel::UnevenPattern{shards.for_kernel()}, plan);
  return exchanger.run(EvenPattern{longest, out.bytes, call.everyone(), call.everyone(), Cell::first, Cell::senders},
                       plan);
}

Choice broadcast(CollectiveCall& call, const ArrayRef& data, int root, const BroadcastOptions& options) {
  const std::size_t block_cap = call.check_options(Operation::broadcast, options.algorithm, options.max_blocks);
  call.check_root(root);
  const Checked array = call.check_array("data", data);
  const bool is_root = call.self() == static_cast<std::size_t>(root);
  const Checked source =
      is_root && options.source ? call.check_sized("source", *options.source, data.count(), data.type()) : array;
  call.check_apart_or_at("source", source, "data", array, 0);
  const bool in_place = source.data == array.data;
  Exchanger exchanger(call, data, source, array);
  if (call.spans_machines()) return internode::broadcast(call, source, array, root, options.max_blocks);
  if (is_root && in_place) exchanger.keep_output_on_failure();
  const kernel::RankMask from_root = kernel::RankMask{1} << root;

  const bool must_forward = options.algorithm == Algorithm::two_shot;
  ExchangeProblem problem =
      exchange_problem(call, array.bytes, array, must_forward ? Algorithm::automatic : options.algorithm, block_cap);
  problem.same_for_all = problem.one_sender = true;
  if (options.algorithm == Algorithm::pipelined && call.ranks() > 1)
    return BroadcastPipeline::of(problem).run(call, exchanger, array.bytes, root);

  const std::size_t slice = slice_of(array.bytes, call.ranks());
  const ExchangePlan straight = plan_exchange(problem);
  const ExchangePlan half = exchanger.plan(slice, Algorithm::automatic, block_cap);
  constexpr double launch_us = 1;
  const double forwarding_us = (2 * half.microseconds) + launch_us;
  const bool spares_a_link = call.ranks() > 1 && problem.link != Link::same_gpu;  // which is what passing on is for
  const bool pays = spares_a_link && call.ranks() > 2 && forwarding_us < straight.microseconds;
  if (options.algorithm == Algorithm::automatic && spares_a_link &&
      may_choose_pipelines(problem.link, problem.direct)) {
    const auto pipeline = BroadcastPipeline::of(problem);
    if (pipeline.plan.microseconds < (pays ? forwarding_us : straight.microseconds))
      return pipeline.run(call, exchanger, array.bytes, root);
  }
  if (!must_forward && (options.algorithm != Algorithm::automatic || !pays)) {
    const kernel::RankMask receivers = in_place ? call.all_but(root) : call.everyone();
    return exchanger.run(EvenPattern{array.bytes, array.bytes, from_root, receivers, Cell::first, Cell::first},
                         straight);
  }

  exec::Schedule schedule;
  call.recording = &schedule;
  call.description.algorithm = Algorithm::two_shot;
  exchanger.run(EvenPattern{slice, array.bytes, from_root, call.all_but(root), Cell::receivers, Cell::receivers}, half,
                1);
  exchanger.run(EvenPattern{slice, array.bytes, call.everyone(), call.all_but(root), Cell::senders, Cell::senders},
                half);
  if (!in_place) {
    schedule.add(exec::Copy{array.data, source.data, array.bytes});
    add_poison(call, schedule, array, exec::StreamSlot::own, exec::Schedule::none);
  }
  call.launch(std::move(schedule));
  return {Algorithm::two_shot, half.blocks, 2 * half.bytes_sent};
}

Choice all_to_all(CollectiveCall& call, const ConstArrayRef& input, const ArrayRef& output,
                  const AllToAllOptions& options) {
  const std::size_t block_cap = call.check_options(Operation::all_to_all, options.algorithm, options.max_blocks);
  if (options.splits) {
    if (!accepts(Operation::all_to_all_with_splits, options.algorithm))
      call.refuse("it has no algorithm ", to_string(options.algorithm), " for splits");
    if (call.spans_machines())
      call.refuse(
          "the ranks span machines, and NCCL cannot send sizes that only the GPU knows; use a batch of messages");
    call.description.operation = Operation::all_to_all_with_splits;
    return all_to_all_by_splits(call, input, output, *options.splits, block_cap);
  }
  const Checked in = call.check_array("input", input);
  const Checked out = call.check_sized("output", output, input.count(), input.type());
  const std::size_t part = ShardSizes::of(call, "input", input, {}).longest;
  call.check_apart("input", in, "output", out);
  Exchanger exchanger(call, output, in, out);
  if (call.spans_machines()) return internode::all_to_all(call, in, out, options.max_blocks);
  return exchanger.run(
      EvenPattern{part, out.bytes, call.everyone(), call.everyone(), Cell::receivers, Cell::senders},
      exchanger.plan(part, call.tuned(options.algorithm, Operation::all_to_all, out.identity != 0, part), block_cap));
}

}  // namespace ops

void all_gather(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream,
                const AllGatherOptions& options) {
  ops::CollectiveCall call(Operation::all_gather, comm, stream);
  ops::all_gather(call, input, output, options);
}

void broadcast(Communicator& comm, ArrayRef data, int root, StreamRef stream, const BroadcastOptions& options) {
  ops::CollectiveCall call(Operation::broadcast, comm, stream);
  ops::broadcast(call, data, root, options);
}

void all_to_all(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream,
                const AllToAllOptions& options) {
  ops::CollectiveCall call(Operation::all_to_all, comm, stream);
  ops::all_to_all(call, input, output, options);
}

}  // namespace peerheap
