// Making a plan: its options, and its memory.
#include "ops/experts/plan.hpp"

#include <climits>

#include "bootstrap/bytes.hpp"

namespace peerheap::detail {
namespace {

namespace ex = kernel::experts;

constexpr const char* expert_planning = "experts";

void check_expert_options(const ExpertOptions& options, int ranks) {
  const auto require = [](bool holds, const auto&... parts) {
    if (!holds) throw InvalidArgument(text(parts...));
  };
  const auto in_range = [&](const char* name, auto value, decltype(value) least, decltype(value) most) {
    require(value >= least && value <= most, name, " is ", value, ", and must be from ", least, " to ", most);
  };
  require(ranks <= rank_limit, "a plan has at most ", rank_limit, " ranks, not ", ranks,
          "; split the communicator first");
  in_range("num_experts", options.num_experts, 1, expert_limit);
  in_range("top_k", options.top_k, 1, top_k_limit);
  in_range("hidden", options.hidden, 1, mib);
  in_range("max_tokens", options.max_tokens, 1, choice_limit / static_cast<unsigned>(options.top_k));
  in_range("alignment", options.alignment, 1, 1024);
  in_range("max_blocks", options.max_blocks, 0, INT_MAX);
  require(is_known(options.layout), "layout is not one of ExpertLayout");
  require(options.layout != ExpertLayout::padded || options.capacity % options.alignment == 0, "a padded capacity of ",
          options.capacity, " is not a multiple of the alignment, ", options.alignment);
  require(is_model_type(options.type), "the dtype must be ", model_type_names());
  require(!options.fp8 || options.hidden % ex::scale_group == 0, "hidden is ", options.hidden,
          ", and with fp8 must be a multiple of ", ex::scale_group);
}

std::string describe_experts(const ExpertOptions& options) {
  return text("num_experts=", options.num_experts, ", top_k=", options.top_k, ", hidden=", options.hidden,
              ", max_tokens=", options.max_tokens, ", dtype=", to_string(options.type),
              ", layout=", row_of(options.layout)->name, ", capacity=", options.capacity,
              ", alignment=", options.alignment, options.fp8 ? ", fp8" : "");
}

/// On a slow link a block goes round a loop of short chunks, so that its reads overlap with its writes.
bool is_slow(Link link) { return link == Link::pinned || link == Link::pcie; }
constexpr int blocks_for_a_slow_link = 16;

}  // namespace

ExpertPlan::ExpertPlan(Context& context, const ExpertOptions& options)
    : context_(context.context_ref()), options_(options) {
  const ops::ProfilerRange range(expert_planning);
  context.watchdog().check();
  context.with_host_group([&](bootstrap::HostGroup& host_group) {
    const bootstrap::RankMap& rank_map = host_group.rank_map();
    const Link link = context.topology().link;
    const auto parts = context.agree(expert_planning, [&] {
      check_expert_options(options, rank_map.size());
      size_arrays(rank_map);
      const int blocks = context.block_cap(options.max_blocks);
      return bootstrap::pack(
          describe_experts(options),
          is_slow(link) && options.max_blocks == 0 ? std::min(blocks, blocks_for_a_slow_link) : blocks, is_slow(link));
    });
    blocks_ = kernel::block_limit;
    bool any_is_slow = false;
    for (int peer = 0; const bootstrap::Part& part : parts) {
      bootstrap::Reader in(part.bytes);
      if (const auto theirs = in.get<std::string>(); theirs != describe_experts(options)) {
        throw Mismatch(text("rank ", rank_map.rank(), " planned experts with ", describe_experts(options),
                            ", and rank ", peer, " with ", theirs),
                       peer, expert_planning);
      }
      blocks_ = std::min(blocks_, static_cast<std::size_t>(in.get<int>()));
      any_is_slow |= in.get<bool>();
      ++peer;
    }
    number_ = context.number_a_plan();
    const auto block_tokens = static_cast<std::uint32_t>(divide_up(options.max_tokens, blocks_));
    args_.block_choices = block_tokens * args_.top_k;
    args_.chunk_tokens = std::min({any_is_slow ? 1U : 8U, block_tokens, ex::chunk_choice_limit / args_.top_k,
                                   ex::gathered_choice_limit / (args_.ranks * args_.top_k)});
    lay_out_inboxes(rank_map);
    allocate(context, host_group);
  });
}

void ExpertPlan::size_arrays(const bootstrap::RankMap& rank_map) {
  const auto narrow = [](auto value) { return static_cast<std::uint32_t>(value); };
  const std::size_t row_bytes = options_.hidden * size_of(options_.type);
  args_.ranks = narrow(rank_map.size());
  args_.inboxes.self = narrow(rank_map.rank());
  args_.experts = narrow(options_.num_experts);
  args_.owners = {args_.experts / args_.ranks, args_.experts % args_.ranks};
  args_.top_k = narrow(options_.top_k);
  args_.hidden = narrow(options_.hidden);
  args_.max_tokens = narrow(options_.max_tokens);
  args_.alignment = narrow(options_.alignment);
  args_.padded = options_.layout == ExpertLayout::padded;
  args_.fp8 = options_.fp8;
  args_.row_pitch = narrow(round_up(row_bytes, 128));
  args_.token_pitch = options_.fp8
                          ? narrow(round_up(options_.hidden + (options_.hidden / ex::scale_group * sizeof(float)), 128))
                          : args_.row_pitch;

  // All ranks get the same capacity, so that their arrays have one shape.
  const std::size_t all_tokens = options_.max_tokens * args_.ranks;
  const std::size_t most_zeros = args_.owners.count(0) * (options_.alignment - 1);
  const std::size_t enough =
      round_up(args_.padded ? all_tokens : (all_tokens * args_.top_k) + most_zeros, options_.alignment);
  const std::size_t capacity = options_.capacity != 0 ? options_.capacity : enough;
  if (capacity > INT_MAX / (args_.padded ? args_.owners.count(0) : 1))
    throw InvalidArgument(text("a capacity of ", capacity, " gives a rank more than ", INT_MAX, " rows"));
  args_.capacity = narrow(capacity);
  args_.rows = narrow(capacity * (args_.padded ? local_experts() : 1));
}

void ExpertPlan::lay_out_inboxes(const bootstrap::RankMap& rank_map) {
  ex::Inboxes& inboxes = args_.inboxes;
  for (int rank = 0; rank < rank_map.size(); ++rank) {
    const bool is_far = !rank_map.is_local(rank);
    inboxes.far |= is_far ? kernel::RankMask{1} << rank : 0;
    inboxes.place[rank] = is_far ? inboxes.far_ranks++ : static_cast<std::uint8_t>(rank_map.local_rank_of(rank));
  }
  const std::size_t peers = args_.ranks - inboxes.far_ranks - 1;
  const std::size_t returning = options_.max_tokens * args_.top_k * args_.row_pitch;
  inboxes.control_bytes =
      static_cast<std::uint32_t>(round_up(ex::Slot::flag_bytes + (args_.block_choices * sizeof(kernel::Word)) +
                                              (args_.owners.count(0) * sizeof(std::uint32_t)),
                                          128));
  const std::size_t controls = blocks_ * inboxes.control_bytes;
  inboxes.token_slot_bytes = options_.max_tokens * args_.token_pitch;
  inboxes.data_offset = peers * controls;
  inboxes.half_bytes = peers != 0 ? inboxes.data_offset + std::max(peers * inboxes.token_slot_bytes, returning) : 0;
  inboxes.staged_slot_bytes = controls + std::max(inboxes.token_slot_bytes, returning);
  staged_bytes_ =
      (2 * std::size_t{inboxes.far_ranks} * inboxes.staged_slot_bytes) + controls + inboxes.token_slot_bytes;
}

void ExpertPlan::allocate(Context& context, bootstrap::HostGroup& host_group) {
  ex::Inboxes& inboxes = args_.inboxes;
  const std::size_t bytes = 2 * inboxes.half_bytes;
  context.on_all_machines(expert_planning, "", [&] {
    inbox_ = context.heap().allocate(expert_planning, bytes, 1, text("an inbox of ", bytes, " bytes"));
    host_group.together(expert_planning, [&] {
      std::byte* own = inbox_->first + (static_cast<std::size_t>(inbox_->local_rank) * inbox_->stride);
      for (const std::size_t half : {std::size_t{0}, inboxes.half_bytes}) {
        if (bytes != 0) context.executor().clear(own + half, inboxes.data_offset);
      }
      staged_ = context.executor().allocate_private(staged_bytes_);
      rounds_ = context.executor().allocate_private(blocks_ * sizeof(kernel::Word));
    });
  });
  inboxes.first = inbox_->first;
  inboxes.stride = inbox_->stride;
  inboxes.staged = staged_.get();
  args_.rounds = reinterpret_cast<kernel::Word*>(rounds_.get());
}

}  // namespace peerheap::detail
