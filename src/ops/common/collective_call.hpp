#pragma once

#include <span>
#include <vector>

#include "base/algorithms.hpp"
#include "base/data_types.hpp"
#include "base/profiler_range.hpp"
#include "exec/schedule.hpp"
#include "ops/common/invocation.hpp"
#include "runtime/call.hpp"

namespace peerheap::ops {

/// How a collective ran.
struct Choice {
  Algorithm algorithm;
  int blocks;
  std::size_t bytes_sent;  // by a rank that sends the most
};

/// The first ranks take what is left over.
constexpr std::size_t even_share(std::size_t total, std::size_t ranks, std::size_t rank) {
  return (total / ranks) + (rank < total % ranks ? 1 : 0);
}

/// One call of a collective. A fused operation hands its own to the collectives that it is made of.
class CollectiveCall : public Invocation {
 public:
  /// Ranks must agree on `layout` too: see Call::layout.
  CollectiveCall(Operation operation, const Communicator& comm, StreamRef stream, std::uint32_t layout = 0)
      : CollectiveCall(operation, detail::context_of(comm), stream, layout) {}

  CollectiveCall(Operation operation, detail::Context& context, StreamRef stream, std::uint32_t layout = 0)
      : Invocation(to_string(operation), context, stream),
        description{.operation = operation, .layout = layout & Call::layout_mask},
        range_(to_string(operation)) {}

  /// A part of `whole` within this machine, for `schedule`. Its arrays are the library's, its ranks are local ranks,
  /// and its steps go by the description and the number of `whole`.
  /// With `ends_whole`, its last step counts the whole as done.
  CollectiveCall(const CollectiveCall& whole, exec::Schedule& schedule, bool ends_whole = false)
      : Invocation(whole), recording(&schedule), whole_(&whole), ends_whole_(ends_whole), range_(whole.name()) {
    arrays_are_ours_ = true;
  }

  [[nodiscard]] bool spans_machines() const { return context().cluster() != nullptr && whole_ == nullptr; }
  [[nodiscard]] std::size_t ranks() const {
    return static_cast<std::size_t>(spans_machines() ? context().rank_map().size() : context().size());
  }
  [[nodiscard]] std::size_t self() const {
    return static_cast<std::size_t>(spans_machines() ? context().rank_map().rank() : context().rank());
  }

  /// Of this machine.
  [[nodiscard]] kernel::RankMask everyone() const { return ~kernel::RankMask{0} >> (rank_limit - context().size()); }
  [[nodiscard]] kernel::RankMask all_but(int rank) const { return everyone() & ~(kernel::RankMask{1} << rank); }

  /// Checks the options for `operation`, which may be a part of this call. Returns the most blocks that it may take.
  [[nodiscard]] std::size_t check_options(Operation operation, Algorithm algorithm, int max_blocks,
                                          ReduceOrder order = ReduceOrder::by_rank) const;

  /// What was asked for; or else what `peerheap tune` has found best, if it has been run.
  [[nodiscard]] Algorithm tuned(Algorithm asked, Operation operation, bool symmetric, std::size_t bytes) const {
    const runtime::Topology& topology = context().topology();
    return asked != Algorithm::automatic
               ? asked
               : topology.tuning.choose({topology.link, context().size(), operation, symmetric}, bytes);
  }

  void check_reduction(DataType type, ReduceOp op) const;
  void check_model_type(DataType type) const;
  void check_root(int root);

  /// `check_array` for one that must have so many elements of the type.
  [[nodiscard]] Checked check_sized(const char* argument, const ConstArrayRef& array, std::size_t count,
                                    DataType type) const;

  void check_apart(const char* first_name, const Checked& first, const char* second_name, const Checked& second) const;

  /// The same, but `part` may also be what starts at `offset` in `whole`.
  void check_apart_or_at(const char* part_name, const Checked& part, const char* whole_name, const Checked& whole,
                         std::size_t offset) const;

  /// Where each rank's shard starts, and the last one ends. Without `sizes`, each has its `even_share`.
  /// They become part of what ranks must agree on.
  [[nodiscard]] std::vector<std::size_t> share_out(const char* argument, std::span<const std::size_t> sizes,
                                                   std::size_t total);

  /// The array whose type and count ranks must agree on.
  void describe(const ConstArrayRef& array) {
    description.element = array.type() == DataType::byte ? element : element_of(array.type());
    description.count = array.count() & Call::count_mask;
  }

  /// For what has no field of its own in the description.
  void also_agree_on(std::uint64_t value);

  /// `output` is what a failure fills with NaN, if the type has one.
  [[nodiscard]] kernel::Collective for_kernel(const Checked& output) const {
    if (whole_ != nullptr) return {context().workspace_with_margin(), whole_->description.pack(), output.data, 0};
    return {context().workspace(), description.pack(), output.data,
            element_types[description.element].has_nan ? output.bytes : 0};
  }

  void submit(exec::Launch kernel) const {
    if (whole_ != nullptr && !ends_whole_) ++kernel.pieces;  // so none of them is the last
    recording != nullptr ? (void)recording->add(kernel) : launch(kernel);
  }

  Call description;
  std::uint8_t element = 0;             // from a binding that knows what the bytes are: an index into `element_types`
  exec::Schedule* recording = nullptr;  // takes the launches instead of the stream

 private:
  const CollectiveCall* whole_ = nullptr;
  bool ends_whole_ = false;
  ProfilerRange range_;
};

/// Fills an output with NaN if the call has failed by then, which copies and matmuls know nothing of.
void add_poison(const CollectiveCall& call, exec::Schedule& schedule, const Checked& output,
                exec::StreamSlot stream_slot, exec::Schedule::Mark after);

}  // namespace peerheap::ops
