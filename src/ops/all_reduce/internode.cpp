// The forms of an all-reduce between machines, from the smallest to the largest. All give the same bits.
#include "ops/all_reduce/internode.hpp"

#include "ops/all_reduce/all_reduce.hpp"
#include "ops/exchange/exchange.hpp"
#include "ops/exchange/internode.hpp"
#include "ops/reduce_scatter/internode.hpp"
#include "ops/reduce_scatter/reduce_scatter.hpp"

namespace peerheap::ops::internode {
namespace {

/// So many bytes take about as long on a fast network as one more inter-node transfer.
constexpr std::size_t worth_a_network_hop = 256 * kib;

/// A larger piece would leave more of the first and last stages with nothing to overlap.
constexpr std::size_t longest_piece = 8 * mib;

using Opening = Hierarchical::Opening;

/// The inputs cross the network in the roll call. Each rank then holds one input of every machine, so one all-reduce
/// within its own gives every machine's result, with the bits that the machine itself would get.
Choice reduce_in_roll_call(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks) {
  Hierarchical steps(call, max_blocks, Opening::own_step, {input.data, input.bytes});
  const runtime::RollCall& roll_call = call.context().cluster()->roll_call();
  const DataType type = call.description.type();
  const auto offset_of = [&](int machine) { return roll_call.stride() * static_cast<unsigned>(machine); };
  // The headers between the inputs are reduced too, and never looked at.
  const std::size_t count = (offset_of(steps.rank_map.machines() - 1) + input.bytes) / size_of(type);

  CollectiveCall step = steps.step(/*is_last=*/true);
  ops::all_reduce(step, {roll_call.inbox() + runtime::RollCall::header_bytes, count, type},
                  {steps.scratch(), count, type}, {.op = steps.op_within_a_machine(), .max_blocks = max_blocks});
  steps.combine(steps.scratch(), roll_call.stride(), steps.scratch() + offset_of(steps.rank_map.machine()),
                {output.data, output.bytes});
  return steps.finish(output);
}

/// For machines that differ in size. Each rank gets every machine's result for the whole array, and combines them
/// itself.
void reduce_everywhere(Hierarchical& steps, std::span<std::byte> input, std::byte* output) {
  const DataType type = steps.call.description.type();
  const std::size_t count = input.size() / size_of(type);
  const std::size_t stride = round_up(input.size(), part_grain);
  std::byte* partial = steps.scratch();
  std::byte* received = partial + stride;

  CollectiveCall step = steps.step();
  ops::all_reduce(step, {input.data(), count, type}, {partial, count, type},
                  {.op = steps.op_within_a_machine(), .max_blocks = steps.max_blocks});
  steps.cross(
      Parts(steps.call.ranks(), input), /*to_owners=*/true, [&](int /*rank*/) { return partial; },
      [&](int machine) { return received + (static_cast<std::size_t>(machine) * stride); });
  steps.combine(received, stride, partial, {output, input.size()});
}

/// One piece for machines of equal size, in one crossing. Each rail has a share, and all its ranks combine that.
class ByRails {
 public:
  static std::size_t most_bytes(const Hierarchical& steps, std::size_t room) {
    const std::size_t slot = round_down(room / static_cast<unsigned>(steps.rank_map.machines()), part_grain);
    return (slot - part_grain) * static_cast<unsigned>(steps.call.context().size());
  }

  ByRails(Hierarchical& steps, std::span<std::byte> input, std::byte* output, std::byte* room)
      : steps_(steps), input_(input), output_(output), room_(room), type_(steps.call.description.type()) {
    const auto rails = static_cast<std::size_t>(steps.call.context().size());
    const std::size_t share = round_up(divide_up(input.size(), rails), part_grain);
    for (std::size_t rail = 0; rail < rails; ++rail)
      counts_.push_back(kernel::share_of(input.size(), share, rail).bytes / size_of(type_));
    own_ = kernel::share_of(input.size(), share, steps.local_rank());
    stride_ = part_grain + share;
  }

  void reduce_within_machine() const {
    CollectiveCall step = steps_.step();
    ops::reduce_scatter(step, array(input_.data(), input_.size()), array(slot(steps_.rank_map.machine()), own_.bytes),
                        {.op = steps_.op_within_a_machine(), .counts = counts_, .max_blocks = steps_.max_blocks});
  }

  void between_machines() const {
    std::byte* const partial = slot(steps_.rank_map.machine());
    steps_.swap({partial, own_.bytes}, [this](int machine) { return slot(machine); });
    steps_.combine(slot(0), stride_, partial, {output_ + own_.begin, own_.bytes});
  }

  void gather_within_machine(bool is_last) const {
    CollectiveCall step = steps_.step(is_last);
    ops::all_gather(step, array(output_ + own_.begin, own_.bytes), array(output_, input_.size()),
                    {.counts = counts_, .max_blocks = steps_.max_blocks});
  }

 private:
  /// The call header goes before it.
  [[nodiscard]] std::byte* slot(int machine) const {
    return room_ + (stride_ * static_cast<unsigned>(machine)) + part_grain;
  }
  [[nodiscard]] ArrayRef array(std::byte* data, std::size_t bytes) const {
    return {data, bytes / size_of(type_), type_};
  }

  Hierarchical& steps_;
  std::span<std::byte> input_;
  std::byte* output_;
  std::byte* room_;
  DataType type_;
  std::vector<std::size_t> counts_;
  kernel::Range own_{};
  std::size_t stride_;
};

/// One piece in two crossings, with the fewest bytes: a reduction to each byte's owner, and a gather from there.
class ByOwners {
 public:
  static std::size_t most_bytes(const Hierarchical& steps, std::size_t /*room*/) {
    return steps.piece_bytes(steps.call.ranks(), 2) * steps.call.ranks();
  }

  ByOwners(Hierarchical& steps, std::span<std::byte> input, std::byte* output, std::byte* room)
      : reduction_(steps, parts_of(steps, input), room, share_of(steps, input) * steps.call.ranks()),
        gather_(steps, parts_of(steps, {output, input.size()}), room),
        own_(steps.own(parts_of(steps, {output, input.size()})).data()) {}

  void reduce_within_machine() const { reduction_.within_machine(); }

  void between_machines() const {
    reduction_.between_machines(own_);
    gather_.between_machines(own_);
  }

  void gather_within_machine(bool is_last) const { gather_.within_machine(is_last); }

 private:
  static std::size_t share_of(const Hierarchical& steps, std::span<std::byte> array) {
    return round_up(divide_up(array.size(), steps.call.ranks()), part_grain);
  }

  /// Any rank may own any byte, so they get them in the order that saves the packing.
  static Parts parts_of(const Hierarchical& steps, std::span<std::byte> array) {
    return in_turn(array, share_of(steps, array), steps.order_for(rank_limit));
  }

  PieceReduction reduction_;
  PieceGather gather_;
  std::byte* own_;
};

/// While a piece crosses the network, the stream gathers the one before it and reduces the one after it. They take
/// turns on the halves of the scratch.
template <class Piece>
void reduce_in_pieces(Hierarchical& steps, const Checked& input, std::byte* output) {
  const std::size_t room = round_down(steps.scratch_bytes() / 2, part_grain);
  const std::size_t most = std::min(longest_piece, Piece::most_bytes(steps, room));
  const auto piece = [&](std::size_t index) {
    const kernel::Range range = kernel::share_of(input.bytes, most, index);
    return Piece(steps, {input.data + range.begin, range.bytes}, output + range.begin,
                 steps.scratch() + (index % 2 * room));
  };
  const std::size_t pieces = divide_up(input.bytes, most);
  if (pieces == 1) {
    const Piece only = piece(0);
    only.reduce_within_machine();
    only.between_machines();
    return only.gather_within_machine(/*is_last=*/true);
  }
  // Ranks that share a GPU must leave room for each other's NCCL kernels.
  const detail::Context& context = steps.call.context();
  steps.max_blocks = std::min(context.block_cap(steps.max_blocks), std::max(context.topology().block_budget / 2, 1));
  exec::Schedule::Mark crossed = exec::Schedule::none;
  for (std::size_t index = 0; index <= pieces; ++index) {
    const exec::Schedule::Mark before = crossed;
    if (index < pieces) {
      const Piece next = piece(index);
      next.reduce_within_machine();
      crossed = steps.beside([&] { next.between_machines(); });
    }
    if (index == 0) continue;
    steps.schedule.wait(exec::StreamSlot::own, before);
    piece(index - 1).gather_within_machine(index == pieces);
  }
}

}  // namespace

Choice all_reduce(CollectiveCall& call, const Checked& input, const Checked& output, int max_blocks) {
  if (input.bytes == 0) return Hierarchical(call, max_blocks).finish(output);
  if (input.bytes <= call.context().cluster()->roll_call().room())
    return reduce_in_roll_call(call, input, output, max_blocks);
  Hierarchical steps(call, max_blocks, Opening::own_step);
  const bool equal = steps.rank_map.has_equal_machines();
  const std::size_t share = input.bytes / static_cast<unsigned>(call.context().size());
  if (equal && share * static_cast<unsigned>(steps.rank_map.machines() - 2) <= worth_a_network_hop) {
    reduce_in_pieces<ByRails>(steps, input, output.data);
  } else if (input.bytes <= worth_a_network_hop / call.ranks()) {
    reduce_everywhere(steps, {input.data, input.bytes}, output.data);
  } else {
    reduce_in_pieces<ByOwners>(steps, input, output.data);
  }
  return steps.finish(output);
}

Choice reduce(CollectiveCall& call, const Checked& input, const Checked& output, int root, int max_blocks) {
  Hierarchical steps(call, max_blocks);
  reduce_parts(steps, all_of_root(call, input, root), output.data);
  return steps.finish(output);
}

}  // namespace peerheap::ops::internode
