// What the kernels of dispatch and combine are given, and where things lie in a plan's memory.
#pragma once

#include "kernel/workspace.hpp"

namespace peerheap::kernel::experts {

/// The most choices, each a token's k-th expert, that a block works on at a time: of one rank, and of all.
inline constexpr std::uint32_t chunk_choice_limit = 256;
inline constexpr std::uint32_t gathered_choice_limit = rank_limit * top_k_limit;

inline constexpr std::uint32_t scale_group = fp8_group;

PEERHEAP_HOST_DEVICE std::uint32_t least(std::uint32_t a, std::uint32_t b) { return a < b ? a : b; }
PEERHEAP_HOST_DEVICE std::uint32_t most(std::uint32_t a, std::uint32_t b) { return a > b ? a : b; }

/// For numbers below 2^20. A GPU has no instruction to divide integers, and this takes a fifth of the steps.
PEERHEAP_HOST_DEVICE std::uint32_t quotient(std::uint32_t dividend, std::uint32_t divisor) {
#if defined(__CUDA_ARCH__)
  return static_cast<std::uint32_t>(__fdividef(static_cast<float>(dividend) + 0.5F, static_cast<float>(divisor)));
#else
  return dividend / divisor;
#endif
}

/// A block's part of one rank's tokens. Where there are fewer tokens than blocks, several share the columns of one.
struct Share {
  std::uint32_t first_token;
  std::uint32_t tokens;
  std::uint32_t first_column;
  std::uint32_t columns;

  PEERHEAP_HOST_DEVICE static Share of(std::uint32_t tokens, std::uint32_t hidden, Grid grid) {
    constexpr std::uint32_t grain = 2 * scale_group;
    const auto block = static_cast<std::uint32_t>(grid.block);
    const auto blocks = static_cast<std::uint32_t>(grid.blocks);
    if (tokens >= blocks || tokens == 0) {
      const std::uint32_t first = block * tokens / blocks;
      return {first, ((block + 1) * tokens / blocks) - first, 0, hidden};
    }
    const std::uint32_t slices = quotient(blocks, tokens);
    const std::uint32_t width = quotient(((hidden + grain - 1) / grain) + slices - 1, slices) * grain;
    const std::uint32_t token = quotient(block, slices);
    const std::uint32_t first_column = (block - (token * slices)) * width;
    if (token >= tokens || first_column >= hidden) return {};
    return {token, 1, first_column, least(width, hidden - first_column)};
  }
};

/// Which rank owns which experts.
struct Owners {
  std::uint32_t each;
  std::uint32_t with_one_more;

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t first(std::uint32_t rank) const {
    return (rank * each) + least(rank, with_one_more);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t count(std::uint32_t rank) const {
    return each + (rank < with_one_more ? 1 : 0);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t of(std::uint32_t expert) const {
    const std::uint32_t in_longer = with_one_more * (each + 1);
    return expert < in_longer ? quotient(expert, each + 1) : with_one_more + quotient(expert - in_longer, each);
  }
};

/// What one block writes for the same block of one rank. The control area starts with a flag on a cache line of its
/// own.
struct Slot {
  static constexpr std::uint32_t flag_bytes = 128;

  std::byte* control;
  std::byte* data;

  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* flag() const { return reinterpret_cast<Word*>(control); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Word* records() const { return reinterpret_cast<Word*>(control + flag_bytes); }
};

enum class Kind : std::uint8_t { dispatch, combine };

/// Each half of a rank's symmetric inbox has the controls of this machine's ranks, and then their data. For a dispatch
/// that is a slot of tokens from each peer. For a combine it is a row for each of the rank's own choices.
///
/// Ranks of other machines, and the rank itself, have slots in its private memory, which NCCL sends and fills.
struct Inboxes {
  std::byte* first;
  std::size_t stride;  // between the ranks'
  std::size_t half_bytes;
  std::size_t data_offset;
  std::size_t token_slot_bytes;
  std::byte* staged;  // a slot to and a slot from each far rank, and then this rank's own
  std::size_t staged_slot_bytes;
  std::uint32_t control_bytes;  // of one block
  std::uint32_t self;
  RankMask far;
  std::uint8_t place[rank_limit];  // a local rank, or a number among the far ranks
  std::uint8_t far_ranks;

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_staged(std::uint32_t peer) const {
    return peer == self || has(far, static_cast<int>(peer));
  }

  /// In the first half, unless it is staged.
  [[nodiscard]] PEERHEAP_HOST_DEVICE Slot slot(Kind kind, Grid grid, std::uint32_t sender,
                                               std::uint32_t receiver) const {
    const std::size_t controls = std::size_t{control_bytes} * static_cast<unsigned>(grid.blocks);
    const std::size_t in_controls = std::size_t{control_bytes} * static_cast<unsigned>(grid.block);
    const std::uint32_t peer = sender == self ? receiver : sender;
    if (is_staged(peer)) {
      const std::uint32_t index = peer == self ? 2U * far_ranks : (2U * place[peer]) + (sender == self ? 0 : 1);
      std::byte* start = staged + (index * staged_slot_bytes);
      return {start + in_controls, start + controls};
    }
    std::byte* half = first + (place[receiver] * stride);
    const std::uint32_t among_peers = place[sender] - (place[sender] > place[receiver] ? 1U : 0U);
    return {half + (among_peers * controls) + in_controls,
            half + data_offset + (kind == Kind::dispatch ? among_peers * token_slot_bytes : 0)};
  }
};

struct Args {
  Collective collective;
  Inboxes inboxes;
  Word* rounds;  // how many each block has finished

  Owners owners;
  std::uint32_t ranks;
  std::uint32_t experts;
  std::uint32_t top_k;
  std::uint32_t hidden;
  std::uint32_t max_tokens;
  std::uint32_t block_choices;  // the most that a block has of one rank
  std::uint32_t chunk_tokens;
  std::uint32_t token_pitch;  // in a dispatch's slot, where FP8's scales follow each row
  std::uint32_t row_pitch;    // in a combine's
  std::uint32_t capacity;
  std::uint32_t rows;
  std::uint32_t alignment;
  bool padded;
  bool fp8;

  bool sends;
  bool receives;
  bool ids_are_int64;
  bool weights_are_float32;
  std::uint32_t tokens;
  const std::byte* input;  // the tokens, or the experts' output
  const std::byte* ids;
  const std::byte* weights;
  bool has_weights;
  std::int32_t* route;
  std::int32_t* offsets;
  std::int32_t* counts;
  float* scales;
  std::byte* parts;

  /// A block sends at least one, which may be empty.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t chunks(const Share& share) const {
    return share.tokens <= chunk_tokens ? 1 : (share.tokens + chunk_tokens - 1) / chunk_tokens;
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t tokens_in(const Share& share, std::uint32_t chunk) const {
    return least(share.tokens - least(share.tokens, chunk * chunk_tokens), chunk_tokens);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::size_t first_token(const Share& share, std::uint32_t chunk) const {
    return share.first_token + (chunk * chunk_tokens);
  }
};

/// A block's part of a route, which it alone writes in a dispatch and reads in a combine.
class Route {
 public:
  /// An entry is a row of this rank's; or this, less one more than the rank that has the row.
  static constexpr std::int32_t no_expert = -1;

  PEERHEAP_HOST_DEVICE static std::size_t block_size(std::uint32_t ranks, std::uint32_t block_choices) {
    return 1 + (std::size_t{ranks} * (1 + block_choices));
  }

  PEERHEAP_HOST_DEVICE Route(const Args& args, Grid grid)
      : first_(args.route + (block_size(args.ranks, args.block_choices) * static_cast<unsigned>(grid.block))),
        each_(1 + args.block_choices) {}

  /// Which dispatch it is of.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::int32_t& stamp() const { return *first_; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::int32_t& tokens(std::uint32_t source) const {
    return first_[1 + (source * each_)];
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::int32_t& entry(std::uint32_t source, std::uint32_t choice) const {
    return (&tokens(source))[1 + choice];
  }

 private:
  std::int32_t* first_;
  std::size_t each_;
};

}  // namespace peerheap::kernel::experts
