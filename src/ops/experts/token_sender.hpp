// The half of a dispatch that sends: see dispatch.hpp.
#pragma once

#include "ops/experts/dispatch_state.hpp"
#include "ops/experts/rows.hpp"

namespace peerheap::kernel::experts {

template <class T, bool whole, Group G>
class TokenSender {
 public:
  PEERHEAP_HOST_DEVICE TokenSender(const Round<G>& round, DispatchState& state, const Share& share)
      : round_(round), args_(round.args), state_(state), share_(share) {}

  /// Every block reads all of the routing, which spares the blocks a barrier.
  PEERHEAP_HOST_DEVICE void read_routing() const {
    read_chunk(0);
    constexpr std::uint32_t in_flight = 4;
    const std::uint32_t choices = args_.tokens * args_.top_k;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t first = round_.lane(); first < choices; first += in_flight * round_.lanes()) {
      std::int64_t ids[in_flight];
      PEERHEAP_UNROLL
      for (std::uint32_t i = 0, choice = first; i < in_flight; ++i, choice += round_.lanes())
        ids[i] = choice < choices ? id_of(choice) : -1;
      PEERHEAP_UNROLL
      for (std::uint32_t i = 0, choice = first; i < in_flight; ++i, choice += round_.lanes()) {
        if (ids[i] == -1) continue;
        if (!is_expert(ids[i]))
          return round_.step.refuse(device::detail::Reason::bad_expert, choice / args_.top_k,
                                    static_cast<Word>(ids[i]));
        count_up(&state_.counts[ids[i]]);
        if (choice < share_.first_token * args_.top_k) count_up(&state_.before[ids[i]]);
      }
    }
  }

  PEERHEAP_HOST_DEVICE void send(std::uint32_t chunk) const {
    const std::uint32_t tokens = args_.tokens_in(share_, chunk);
    const std::size_t first_token = args_.first_token(share_, chunk);
    const std::uint32_t choices = tokens * args_.top_k;
    if (chunk != 0) {
      read_chunk(chunk);
      round_.step.sync();
    }
    round_.for_each_from_top(choices + (chunk == 0 ? args_.experts : 0),
                             [&](std::uint32_t i) { i < choices ? send_record(chunk, i) : send_count(i - choices); });
    args_.fp8 ? send_quantized(first_token, tokens) : send_rows(first_token, tokens);
    round_.raise_flags(args_.tokens, chunk + 1);
    round_.for_each_from_top(chunk + 1 < args_.chunks(share_) ? choices : 0, [&](std::uint32_t i) {
      if (state_.chosen[i] != Record::no_expert) count_up(&state_.before[state_.chosen[i]]);
    });
  }

 private:
  PEERHEAP_HOST_DEVICE void read_chunk(std::uint32_t chunk) const {
    round_.for_each_from_top(args_.tokens_in(share_, chunk) * args_.top_k, [&](std::uint32_t i) {
      const std::int64_t id = id_of((args_.first_token(share_, chunk) * args_.top_k) + i);
      state_.chosen[i] = static_cast<std::uint16_t>(is_expert(id) ? id : Record::no_expert);
    });
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE std::int64_t id_of(std::size_t choice) const {
    return args_.ids_are_int64 ? reinterpret_cast<const std::int64_t*>(args_.ids)[choice]
                               : reinterpret_cast<const std::int32_t*>(args_.ids)[choice];
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_expert(std::int64_t id) const {
    return static_cast<Word>(id) < args_.experts;
  }

  PEERHEAP_HOST_DEVICE void send_count(std::uint32_t expert) const {
    const std::uint32_t owner = state_.owner[expert];
    auto* theirs = reinterpret_cast<std::uint32_t*>(state_.peers.to[owner].records() + args_.block_choices);
    theirs[expert - args_.owners.first(owner)] = state_.counts[expert];
  }

  PEERHEAP_HOST_DEVICE void send_record(std::uint32_t chunk, std::uint32_t i) const {
    const std::uint32_t expert = state_.chosen[i];
    const float weight = weight_of<T>(args_, (args_.first_token(share_, chunk) * args_.top_k) + i);
    std::uint32_t index = expert != Record::no_expert ? state_.before[expert] : 0;
    for (std::uint32_t earlier = 0; earlier < i; ++earlier) index += state_.chosen[earlier] == expert ? 1U : 0U;
    const auto word = same_bits<Word>(Record{(index * (Record::no_expert + 1)) + expert, weight});
    for (std::uint32_t rank = 0; rank < args_.ranks; ++rank)
      state_.peers.to[rank].records()[(chunk * args_.chunk_tokens * args_.top_k) + i] = word;
  }

  /// Calls `job(row)` with the token's row in the slot of each rank that wants it. For whole warps.
  template <class Job>
  PEERHEAP_HOST_DEVICE void for_each_copy(std::size_t first_token, std::uint32_t token, Job job) const {
    const RankMask wanting = union_of(round_.lane(), args_.top_k, [&](std::uint32_t k) {
      const std::uint32_t expert = state_.chosen[(token * args_.top_k) + k];
      return expert != Record::no_expert ? RankMask{1} << state_.owner[expert] : 0;
    });
    for_each_bit(wanting, [&](std::uint32_t rank) {
      job(state_.peers.to[rank].data + ((first_token + token) * args_.token_pitch));
    });
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE const std::byte* own_columns(std::size_t token) const {
    return args_.input + (((token * args_.hidden) + share_.first_column) * sizeof(T));
  }

  PEERHEAP_HOST_DEVICE void send_rows(std::size_t first_token, std::uint32_t tokens) const {
    const std::uint32_t bytes = share_.columns * std::uint32_t{sizeof(T)};
    round_.for_each_tile(tokens, bytes, Tile<whole>::bytes, [&](std::uint32_t token, std::uint32_t at) {
      const auto tile = Tile<whole>::read(own_columns(first_token + token), at, bytes);
      for_each_copy(first_token, token,
                    [&](std::byte* row) { tile.write(row + (share_.first_column * sizeof(T)), at, bytes); });
    });
  }

  PEERHEAP_HOST_DEVICE void send_quantized(std::size_t first_token, std::uint32_t tokens) const {
    using Codes = Quantized<T, whole>;
    constexpr std::uint32_t tile_bytes = Lockstep::size / Codes::lanes * Codes::group_bytes;
    const std::uint32_t bytes = share_.columns * std::uint32_t{sizeof(T)};
    round_.for_each_tile(tokens, bytes, tile_bytes, [&](std::uint32_t token, std::uint32_t at) {
      // Lanes beyond the row's end repeat its last group, and write nothing.
      const std::size_t group = least(at, bytes - 1) / Codes::group_bytes;
      const Codes codes(own_columns(first_token + token) + (group * Codes::group_bytes), round_.lane());
      const std::size_t in_row = (share_.first_column / scale_group) + group;
      for_each_copy(first_token, token, [&](std::byte* row) {
        if (at < bytes)
          codes.write(row + (in_row * scale_group), reinterpret_cast<float*>(row + args_.hidden) + in_row);
      });
    });
  }

  const Round<G>& round_;
  const Args& args_;
  DispatchState& state_;
  const Share& share_;
};

}  // namespace peerheap::kernel::experts
