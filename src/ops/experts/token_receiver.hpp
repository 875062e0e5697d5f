// The half of a dispatch that receives: see dispatch.hpp.
#pragma once

#include "ops/experts/dispatch_state.hpp"
#include "ops/experts/rows.hpp"

namespace peerheap::kernel::experts {

template <class T, bool whole, Group G>
class TokenReceiver {
 public:
  PEERHEAP_HOST_DEVICE TokenReceiver(const Round<G>& round, DispatchState& state)
      : round_(round),
        args_(round.args),
        state_(state),
        route_(args_, round.step.grid()),
        local_experts_(args_.owners.count(round.self())),
        chunk_choices_(args_.chunk_tokens * args_.top_k) {}

  /// Gives how many chunks there are.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t receive(std::uint32_t chunk) const {
    round_.for_each(args_.ranks, [&](std::uint32_t source) { wait_for(source, chunk); });
    if (!round_.step.sync()) return 0;
    admit_next_kernel();
    const Record head = record_at(chunk, round_.lane());  // loaded beside the counts
    if (chunk == 0 && !lay_out_experts()) return 0;
    round_.for_each(args_.ranks * chunk_choices_,
                    [&](std::uint32_t i) { place(chunk, i, i == round_.lane() ? head : record_at(chunk, i)); });
    const Share longest = round_.largest_share();
    round_.step.sync();
    round_.for_each_tile(args_.tokens_in(longest, chunk) * args_.ranks, longest.columns * element_bytes(),
                         Tile<whole>::bytes, [&](std::uint32_t row, std::uint32_t at) {
                           const std::uint32_t token = quotient(row, args_.ranks);
                           copy_tile(chunk, row - (token * args_.ranks), token, at);
                         });
    return args_.chunks(longest);
  }

  PEERHEAP_HOST_DEVICE void report_no_rows() const {
    round_.for_each(local_experts_, [&](std::uint32_t expert) { args_.offsets[expert] = args_.counts[expert] = 0; });
  }

 private:
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t element_bytes() const { return args_.fp8 ? 1 : sizeof(T); }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::byte* row_at(std::size_t row) const {
    return args_.collective.output + (row * args_.hidden * element_bytes());
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t aligned(std::uint32_t rows) const {
    return args_.alignment == 1 ? rows : (rows + args_.alignment - 1) / args_.alignment * args_.alignment;
  }

  PEERHEAP_HOST_DEVICE void wait_for(std::uint32_t source, std::uint32_t chunk) const {
    Share& share = state_.peers.share[source];
    if (chunk != 0 && chunk >= args_.chunks(share)) return;
    const std::uint32_t tokens =
        source == round_.self() ? args_.tokens : least(round_.wait_for(source, chunk + 1), args_.max_tokens);
    if (chunk != 0) return;
    share = Share::of(tokens, args_.hidden, round_.step.grid());
    route_.tokens(source) = static_cast<std::int32_t>(tokens);
    if (source == 0) route_.stamp() = static_cast<std::int32_t>(round_.stamp());
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE bool is_present(std::uint32_t chunk, std::uint32_t source,
                                                     std::uint32_t choice) const {
    return source < args_.ranks && choice < args_.tokens_in(state_.peers.share[source], chunk) * args_.top_k;
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Record record_at(std::uint32_t chunk, std::uint32_t i) const {
    const std::uint32_t source = quotient(i, chunk_choices_);
    const std::uint32_t choice = i - (source * chunk_choices_);
    if (!is_present(chunk, source, choice)) return {Record::no_expert, 0};
    return same_bits<Record>(state_.peers.from[source].records()[(chunk * chunk_choices_) + choice]);
  }

  /// Each thread takes a run of the local experts. False if the rows do not fit.
  [[nodiscard]] PEERHEAP_HOST_DEVICE bool lay_out_experts() const {
    const std::uint32_t each = quotient(local_experts_ + round_.lanes() - 1, round_.lanes());
    const std::uint32_t first = least(round_.lane() * each, local_experts_);
    const std::uint32_t end = least(first + each, local_experts_);
    std::uint32_t rows = 0;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t expert = first; expert < end; ++expert) rows += aligned(add_up_sources(expert));
    const std::uint32_t warp = round_.lane() / Lockstep::size;
    const std::uint32_t lane = round_.lane() % Lockstep::size;
    std::uint32_t packed = Lockstep::sum_before(lane, rows);
    if (lane == Lockstep::size - 1) state_.rows_of_warp[warp] = packed + rows;
    round_.step.sync();

    for (std::uint32_t before = 0; before < warp && first != end; ++before) packed += state_.rows_of_warp[before];
    PEERHEAP_NO_UNROLL
    for (std::uint32_t expert = first; expert < end; ++expert) {
      const std::uint32_t length = aligned(state_.counts[expert]);
      const std::uint32_t start = state_.starts[expert] = args_.padded ? expert * args_.capacity : packed;
      packed += length;
      const std::uint32_t needed = args_.padded ? length : packed;
      if (needed > args_.capacity && (args_.padded || expert + 1 == local_experts_))
        round_.step.refuse(device::detail::Reason::overflow, needed, args_.capacity);
      if (round_.step.grid().block != 0) continue;
      args_.counts[expert] = static_cast<std::int32_t>(state_.counts[expert]);
      args_.offsets[expert] = static_cast<std::int32_t>(start + length);
    }
    if (!round_.step.sync()) return false;
    if (args_.alignment != 1) fill_with_zeros();
    return true;
  }

  /// Notes where each source's rows of an expert start among that expert's, and gives how many there are.
  [[nodiscard]] PEERHEAP_HOST_DEVICE std::uint32_t add_up_sources(std::uint32_t expert) const {
    constexpr std::uint32_t in_flight = 8;
    std::uint32_t total = 0;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t first = 0; first < args_.ranks; first += in_flight) {
      std::uint32_t counts[in_flight]{};
      PEERHEAP_UNROLL
      for (std::uint32_t i = 0; i < in_flight; ++i) {
        if (first + i >= args_.ranks) break;
        counts[i] = reinterpret_cast<const std::uint32_t*>(state_.peers.from[first + i].records() +
                                                           args_.block_choices)[expert];
      }
      PEERHEAP_UNROLL
      for (std::uint32_t i = 0; i < in_flight; ++i) {
        if (first + i >= args_.ranks) break;
        state_.starts[((first + i) * local_experts_) + expert] = total;
        total += counts[i];
      }
    }
    return state_.counts[expert] = total;
  }

  PEERHEAP_HOST_DEVICE void fill_with_zeros() const {
    const Grid grid = round_.step.grid();
    const std::uint32_t bytes = args_.hidden * element_bytes();
    const std::uint32_t groups = args_.fp8 ? args_.hidden / scale_group : 0;
    PEERHEAP_NO_UNROLL
    for (auto expert = static_cast<std::uint32_t>(grid.block); expert < local_experts_;
         expert += static_cast<unsigned>(grid.blocks)) {
      const std::size_t first = state_.starts[expert] + state_.counts[expert];
      const std::uint32_t rows = aligned(state_.counts[expert]) - state_.counts[expert];
      round_.for_each_tile(rows, bytes, Tile<whole>::bytes, [&](std::uint32_t row, std::uint32_t at) {
        Tile<whole>{}.write(row_at(first + row), at, bytes);
      });
      round_.for_each(rows * groups, [&](std::uint32_t i) { args_.scales[(first * groups) + i] = 0; });
    }
  }

  /// A transfer between machines that is stopped midway can deliver any record, so none is trusted with an address.
  PEERHEAP_HOST_DEVICE void place(std::uint32_t chunk, std::uint32_t i, Record record) const {
    const std::uint32_t source = quotient(i, chunk_choices_);
    const std::uint32_t choice = i - (source * chunk_choices_);
    std::int32_t row = Route::no_expert;
    if (record.expert() < args_.experts) {
      const std::uint32_t expert = record.expert() - args_.owners.first(round_.self());
      row = Route::no_expert - 1 - state_.owner[record.expert()];
      if (expert < local_experts_) {
        const std::uint32_t of_earlier_sources = source != 0 ? state_.starts[(source * local_experts_) + expert] : 0;
        const std::uint32_t wanted = state_.starts[expert] + of_earlier_sources + record.index();
        row = wanted < args_.rows ? static_cast<std::int32_t>(wanted) : Route::no_expert;
      }
    }
    state_.placed[i] = {row, record.weight};
    if (is_present(chunk, source, choice)) route_.entry(source, (chunk * chunk_choices_) + choice) = row;
  }

  PEERHEAP_HOST_DEVICE void copy_tile(std::uint32_t chunk, std::uint32_t source, std::uint32_t token,
                                      std::uint32_t at) const {
    const DispatchState::Placed* placed = &state_.placed[(source * chunk_choices_) + (token * args_.top_k)];
    const Word wanted =
        union_of(round_.lane(), args_.top_k, [&](std::uint32_t k) { return Word{placed[k].row >= 0} << k; });
    if (wanted == 0) return;

    const Share& share = state_.peers.share[source];
    const std::byte* from =
        state_.peers.from[source].data + ((args_.first_token(share, chunk) + token) * args_.token_pitch);
    const std::uint32_t begin = at + (share.first_column * element_bytes());
    const std::uint32_t end = (share.first_column + share.columns) * element_bytes();
    const auto tile = Tile<whole>::read(from, begin, end);
    // With FP8, a lane takes the scale of the tile's group that has its number.
    const std::uint32_t lane = round_.lane() % Lockstep::size;
    const std::uint32_t scaled = begin + (lane * (scale_group - 16));
    const bool has_scale =
        args_.fp8 && scaled % scale_group == 0 && lane * scale_group < Tile<whole>::bytes && scaled < end;
    const float scale = has_scale ? reinterpret_cast<const float*>(from + args_.hidden)[scaled / scale_group] : 0;

    for_each_bit(wanted, [&](std::uint32_t k) {
      const auto row = static_cast<std::size_t>(placed[k].row);
      if (has_scale) args_.scales[((row * args_.hidden) + scaled) / scale_group] = scale;
      if (!args_.has_weights) return tile.write(row_at(row), begin, end);
      PEERHEAP_UNROLL
      for (std::uint32_t i = 0; i < Tile<whole>::in_flight; ++i)
        Access<whole>::write(Floats<T>::product(tile.vectors[i], placed[k].weight).rounded(), row_at(row),
                             begin + (i * Tile<whole>::step), end);
    });
  }

  const Round<G>& round_;
  const Args& args_;
  DispatchState& state_;
  Route route_;
  std::uint32_t local_experts_;
  std::uint32_t chunk_choices_;
};

}  // namespace peerheap::kernel::experts
