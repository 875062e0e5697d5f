#include "ops/common/collective_call.hpp"

#include "bootstrap/bytes.hpp"
#include "kernel/kernels.hpp"

namespace peerheap::ops {

std::size_t CollectiveCall::check_options(Operation operation, Algorithm algorithm, int max_blocks,
                                          ReduceOrder order) const {
  if (!is_known(algorithm)) refuse("algorithm is not one of Algorithm");
  if (!accepts(operation, algorithm, order)) refuse("it has no algorithm ", to_string(algorithm));
  if (max_blocks < 0) refuse("max_blocks is ", max_blocks, ", and cannot be negative");
  return static_cast<std::size_t>(context().block_cap(max_blocks));
}

void CollectiveCall::check_reduction(DataType type, ReduceOp op) const {
  if (!is_known(op)) refuse("op is not one of ReduceOp");
  if (type == DataType::byte) refuse("input must be ", reducible_type_names());
  if (!has_op(type, op)) refuse("complex numbers have only sum and average, not ", to_string(op));
}

void CollectiveCall::check_model_type(DataType type) const {
  if (!is_model_type(type)) refuse("the arrays must be ", model_type_names(), ", not ", to_string(type));
}

void CollectiveCall::check_root(int root) {
  if (root < 0 || static_cast<std::size_t>(root) >= ranks())
    refuse("root ", root, " is out of range for ", ranks(), " ranks");
  description.channel = static_cast<std::uint16_t>(root);
}

Checked CollectiveCall::check_sized(const char* argument, const ConstArrayRef& array, std::size_t count,
                                    DataType type) const {
  if (array.count() != count || array.type() != type) {
    refuse(argument, " has ", array.count(), " elements of ", to_string(array.type()), ", and must have ", count,
           " of ", to_string(type));
  }
  return check_array(argument, array);
}

void CollectiveCall::check_apart(const char* first_name, const Checked& first, const char* second_name,
                                 const Checked& second) const {
  if (first.bytes == 0 || second.bytes == 0) return;
  if (bytes_between(first.data, second.data) < first.bytes || bytes_between(second.data, first.data) < second.bytes)
    refuse(first_name, " overlaps ", second_name);
}

void CollectiveCall::check_apart_or_at(const char* part_name, const Checked& part, const char* whole_name,
                                       const Checked& whole, std::size_t offset) const {
  if (bytes_between(whole.data, part.data) != offset) check_apart(part_name, part, whole_name, whole);
}

std::vector<std::size_t> CollectiveCall::share_out(const char* argument, std::span<const std::size_t> sizes,
                                                   std::size_t total) {
  if (!sizes.empty() && sizes.size() != ranks())
    refuse(argument, " has ", sizes.size(), " entries, and must have one for each of ", ranks(), " ranks");
  std::vector<std::size_t> starts{0};
  starts.reserve(ranks() + 1);
  bool spread_evenly = true;
  for (std::size_t rank = 0; rank < ranks(); ++rank) {
    const std::size_t even = even_share(total, ranks(), rank);
    const std::size_t size = sizes.empty() ? even : sizes[rank];
    if (size > total - starts.back()) refuse(argument, " add up to more than ", total);
    spread_evenly = spread_evenly && size == even;
    starts.push_back(starts.back() + size);
  }
  if (starts.back() != total) refuse(argument, " add up to ", starts.back(), ", and not to ", total);
  if (!spread_evenly) {
    for (const std::size_t start : starts) also_agree_on(start);
  }
  return starts;
}

void CollectiveCall::also_agree_on(std::uint64_t value) {
  description.output = bootstrap::fingerprint(bootstrap::pack(description.output, value));
}

void add_poison(const CollectiveCall& call, exec::Schedule& schedule, const Checked& output,
                exec::StreamSlot stream_slot, exec::Schedule::Mark after) {
  if (call.for_kernel(output).nan_bytes == 0) return;
  const kernel::Poison::Args args{call.context().workspace().comm, output.data, output.bytes};
  // Few threads, so that it finds room beside a matmul. It hardly ever has work.
  const int blocks = std::min(call.context().copy_blocks(output.bytes), exec::multiprocessors_for_copies);
  schedule.add(exec::Launch{kernel::CommonKernels::id<kernel::Poison>(), &args, sizeof(args), exec::Ordering::stream,
                            blocks, 4 * kernel::warp_size},
               stream_slot, {after});
}

}  // namespace peerheap::ops
