#include "ops/all_reduce/internode.hpp"

#include "ops/all_reduce/all_reduce.hpp"
#include "ops/exchange/internode.hpp"
#include "ops/reduce_scatter/internode.hpp"

namespace peerheap::ops::internode {
namespace {

/// So many bytes take about as long on a fast network as one more inter-node transfer.
constexpr std::size_t worth_a_network_hop = 256 * kib;

/// Each rank gets every machine's result for the whole array, and combines them itself.
void reduce_everywhere(Hierarchical& steps, std::span<std::byte> input, std::byte* output) {
  const DataType type = steps.call.description.type();
  const std::size_t count = input.size() / size_of(type);
  const std::size_t stride = round_up(input.size(), part_grain);
  std::byte* partial = steps.scratch();
  std::byte* received = partial + stride;

  CollectiveCall step(steps.call, steps.schedule);
  ops::all_reduce(step, {input.data(), count, type}, {partial, count, type},
                  {.op = steps.op_within_a_machine(), .max_blocks = steps.max_blocks});
  steps.cross(
      Parts(steps.call.ranks(), input), /*to_owners=*/true, [&](int /*rank*/) { return partial; },
      [&](int machine) { return received + (static_cast<std::size_t>(machine) * stride); });
  steps.combine(received, stride, partial, {output, input.size()});
}

/// The inputs cross the network in the roll call. Each rank then holds one input of every machine, so one all-reduce
/// within its own gives every machine's result, with the bits that the machine itself would get.
Choice reduce_in_roll_call(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks) {
  Hierarchical steps(call, max_blocks, {input.data, input.bytes});
  const runtime::RollCall& roll_call = call.context().cluster()->roll_call();
  const DataType type = call.description.type();
  const auto offset_of = [&](int machine) { return roll_call.stride() * static_cast<unsigned>(machine); };
  // The headers between the inputs are reduced too, and never looked at.
  const std::size_t count = (offset_of(steps.rank_map.machines() - 1) + input.bytes) / size_of(type);

  CollectiveCall step(call, steps.schedule);
  step.ends_whole = true;
  ops::all_reduce(step, {roll_call.inbox() + runtime::RollCall::header_bytes, count, type},
                  {steps.scratch(), count, type}, {.op = steps.op_within_a_machine(), .max_blocks = max_blocks});
  steps.combine(steps.scratch(), roll_call.stride(), steps.scratch() + offset_of(steps.rank_map.machine()),
                {output.data, output.bytes});
  return steps.finish(output);
}

}  // namespace

Choice all_reduce(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks) {
  if (input.bytes != 0 && input.bytes <= call.context().cluster()->roll_call().room())
    return reduce_in_roll_call(call, input, output, max_blocks);
  Hierarchical steps(call, max_blocks);
  if (input.bytes != 0 && input.bytes <= worth_a_network_hop / call.ranks()) {
    reduce_everywhere(steps, {input.data, input.bytes}, output.data);
    return steps.finish(output);
  }
  // Any rank may own any byte, so they get them in the order that saves the packing.
  const std::vector<int> order = steps.order_for(rank_limit);
  const std::size_t most = steps.piece_bytes(call.ranks()) * call.ranks();
  for (std::size_t done = 0; done < input.bytes; done += most) {
    const std::size_t bytes = std::min(most, input.bytes - done);
    const std::size_t share = round_up(divide_up(bytes, call.ranks()), part_grain);
    const Parts results = in_turn({output.data + done, bytes}, share, order);
    reduce_parts(steps, in_turn({input.data + done, bytes}, share, order), results[call.self()].data());
    gather_parts(steps, results[call.self()].data(), results);
  }
  return steps.finish(output);
}

Choice reduce(CollectiveCall& call, const Checked& input, const Checked& output, int root, int max_blocks) {
  Hierarchical steps(call, max_blocks);
  reduce_parts(steps, all_of_root(call, input, root), output.data);
  return steps.finish(output);
}

}  // namespace peerheap::ops::internode
