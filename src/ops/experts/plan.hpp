#pragma once

#include "base/names.hpp"
#include "ops/common/collective_call.hpp"
#include "ops/common/halves.hpp"
#include "ops/experts/args.hpp"
#include "peerheap/experts.hpp"

namespace peerheap {

template <>
inline constexpr auto table_of<ExpertLayout> =
    std::to_array<Named<ExpertLayout>>({{ExpertLayout::packed, "packed"}, {ExpertLayout::padded, "padded"}});

namespace detail {

/// All that stands behind an Experts.
class ExpertPlan {
 public:
  /// Collective. Fails on all ranks or none.
  ExpertPlan(Context& context, const ExpertOptions& options);

  void run(const DispatchArrays& arrays, ops::Half half, StreamRef stream);
  void run(const CombineArrays& arrays, ops::Half half, StreamRef stream);

  [[nodiscard]] const ExpertOptions& options() const { return options_; }
  [[nodiscard]] std::size_t first_expert() const { return args_.owners.first(args_.inboxes.self); }
  [[nodiscard]] std::size_t local_experts() const { return args_.owners.count(args_.inboxes.self); }
  [[nodiscard]] std::size_t capacity() const { return args_.capacity; }
  [[nodiscard]] std::size_t rows() const { return args_.rows; }
  [[nodiscard]] std::size_t route_size() const {
    return blocks_ * kernel::experts::Route::block_size(args_.ranks, args_.block_choices);
  }
  [[nodiscard]] std::size_t workspace_bytes() const { return (2 * args_.inboxes.half_bytes) + staged_bytes_; }
  [[nodiscard]] std::size_t blocks() const { return blocks_; }

  /// Each block's count of finished rounds, in the processor's memory.
  [[nodiscard]] std::span<kernel::Word> rounds() const { return {args_.rounds, blocks_}; }

 private:
  void size_arrays(const bootstrap::RankMap& rank_map);
  void lay_out_inboxes(const bootstrap::RankMap& rank_map);
  void allocate(Context& context, bootstrap::HostGroup& host_group);

  [[nodiscard]] std::uint32_t count_tokens(const ops::CollectiveCall& call, const char* name,
                                           const ConstArrayRef& rows) const;
  ops::Checked check_weights(const ops::CollectiveCall& call, const std::optional<ConstArrayRef>& weights,
                             kernel::experts::Args& args) const;
  void launch(ops::CollectiveCall& call, kernel::experts::Args args, ops::Half half, const ops::Checked& output);
  [[nodiscard]] std::vector<nccl::Transfer> far_transfers(kernel::experts::Kind kind) const;

  Context::ContextRef context_;
  ExpertOptions options_;
  std::uint64_t number_ = 0;
  std::size_t blocks_ = 0;
  std::size_t staged_bytes_ = 0;
  kernel::experts::Args args_{};
  std::shared_ptr<const Allocation> inbox_;
  std::shared_ptr<std::byte> staged_;
  std::shared_ptr<std::byte> rounds_;
  ops::Halves halves_;
  std::array<std::uintptr_t, 4> begun_with_{};
};

}  // namespace detail
}  // namespace peerheap
