#pragma once

#include <memory>
#include <optional>
#include <span>

#include "ops/common/halves.hpp"
#include "ops/halo/tables.hpp"
#include "runtime/context.hpp"

namespace peerheap::detail {

/// All that stands behind a Halo.
class HaloPlan {
 public:
  enum class Call : std::uint8_t { exchange, begin, end, reverse };

  /// Collective. Fails on all ranks or none.
  HaloPlan(Context& context, const ops::HaloRequest& request);

  /// The same plan, with the same inbox, for four separate rows (see HaloArrays) that have these strides. Local.
  [[nodiscard]] HaloPlan for_rows(const std::vector<ops::Lengths>& strides) const;

  void run(Call call, std::span<const peerheap::ArrayRef> arrays, StreamRef stream);

  [[nodiscard]] const ops::BufferLayout& buffer_layout() const { return shared_->buffer_layout; }
  [[nodiscard]] std::size_t workspace_bytes() const { return buffer_layout().shared_bytes() + table_bytes_; }

  static const char* name_of(Call call);

  /// Each block's count of finished rounds, in the processor's memory.
  [[nodiscard]] std::span<kernel::Word> rounds() const { return {args_.rounds, buffer_layout().blocks}; }

 private:
  /// What the ranks have made together.
  struct Shared {
    Context::ContextRef context;
    ops::HaloGrid grid;
    ops::BufferLayout buffer_layout;
    std::uint64_t number;
    kernel::RankMask neighbours = 0;
    std::shared_ptr<const Allocation> inbox{};
    std::shared_ptr<std::byte> rounds{};
    std::shared_ptr<std::byte> remote_faces{};  // null if no face crosses to another machine
    std::vector<nccl::Transfer> transfers{};
    ops::Halves halves{};
  };

  void bind(Context& context, ops::HaloArrays arrays);
  [[nodiscard]] exec::Launch launch_of(Call call, const kernel::HaloArgs& args) const;
  void exchange_remote_faces(const ops::Invocation& invocation, Call call, const kernel::HaloArgs& args) const;
  [[nodiscard]] std::byte* check_array(const ops::Invocation& invocation, Call call, std::size_t index,
                                       const peerheap::ArrayRef& array) const;

  std::shared_ptr<Shared> shared_;
  ops::HaloArrays arrays_;
  std::vector<std::string> names_;  // of the arrays, for errors
  std::shared_ptr<std::byte> tables_;
  std::size_t table_bytes_ = 0;
  kernel::HaloArgs args_{};

  /// As in HaloTables.
  using Table = std::span<const kernel::FaceTask>;
  std::size_t unit_ = 0;
  Table reversed_;
  Table intra_node_;
  Table inter_node_;
  Table packed_;
};

}  // namespace peerheap::detail
