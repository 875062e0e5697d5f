// Combine. round.hpp has the protocol, and the flag's number is the stamp of the route.
//
// A block sends each row back to the block that it came from, to the place of its token and k. Rows are not summed
// before they leave, since the bits would then depend on which rank has which expert.
#pragma once

#include "ops/experts/round.hpp"
#include "ops/experts/rows.hpp"

namespace peerheap::kernel::experts {

struct CombineState {
  struct Leaving {
    std::uint32_t row;
    std::uint16_t source;
    std::uint16_t choice;  // in the chunk
  };

  struct Term {
    const std::byte* row;  // null for no expert
    float weight;
  };

  Peers peers;
  Leaving leaving[gathered_choice_limit];
  std::uint32_t leaving_count;
  Term terms[chunk_choice_limit];
};

template <class T, bool whole>
struct Combine {
  using Args = experts::Args;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    auto& state = group.template shared<CombineState>();
    const Share share = Share::of(args.tokens, args.hidden, grid);
    if (group.lane() == 0) state.leaving_count = 0;
    state.peers.find_slots(lanes_of(group), grid, args, Kind::combine);

    wait_for_stream();
    Step step(group, grid, args.collective);
    const Round<G> round(step, args, state.peers, Kind::combine);
    const Block<G> block{round, args, state, share, Route(args, grid), args.chunk_tokens * args.top_k};
    const auto stamp = static_cast<std::uint32_t>(block.route.stamp());
    const std::int32_t head = block.entry_at(0, round.lane());  // loaded beside the rest of the route
    block.read_shares(stamp);
    round.choose_half();
    if (args.receives) step.post_call();
    step.sync();

    const Share longest = round.largest_share();
    round.run(
        args.chunks(longest),
        [&](std::uint32_t chunk) {
          block.send(chunk, head, longest.columns);
          round.raise_flags(stamp, chunk + 1);
          if (group.lane() == 0) state.leaving_count = 0;
        },
        [&](std::uint32_t chunk) {
          block.receive(chunk, stamp);
          return args.chunks(share);
        });
    static_cast<void>(round.finish());
  }

 private:
  template <Group G>
  struct Block {
    const Round<G>& round;
    const Args& args;
    CombineState& state;
    const Share& share;
    Route route;
    std::uint32_t chunk_choices;

    /// Nothing in a route is trusted to be in range, since it is the user's memory.
    PEERHEAP_HOST_DEVICE void read_shares(std::uint32_t stamp) const {
      round.for_each(args.ranks, [&](std::uint32_t source) {
        const auto tokens = static_cast<std::uint32_t>(route.tokens(source));
        if (!round.is_of_this_plan(stamp) || tokens > args.max_tokens ||
            (source == round.self() && tokens != args.tokens))
          round.step.refuse(device::detail::Reason::bad_route, round.self(), 0);
        state.peers.share[source] = Share::of(least(tokens, args.max_tokens), args.hidden, round.step.grid());
      });
    }

    [[nodiscard]] PEERHEAP_HOST_DEVICE std::int32_t entry_at(std::uint32_t chunk, std::uint32_t i) const {
      const std::uint32_t source = quotient(i, chunk_choices);
      const std::uint32_t choice = (chunk * chunk_choices) + i - (source * chunk_choices);
      return source < args.ranks && choice < args.block_choices ? route.entry(source, choice) : Route::no_expert;
    }

    [[nodiscard]] PEERHEAP_HOST_DEVICE const std::byte* own_row(std::size_t row) const {
      return args.input + (row * args.hidden * sizeof(T));
    }

    PEERHEAP_HOST_DEVICE void send(std::uint32_t chunk, std::int32_t head, std::uint32_t most_columns) const {
      round.for_each(args.ranks * chunk_choices, [&](std::uint32_t i) {
        const std::uint32_t source = quotient(i, chunk_choices);
        const std::uint32_t choice = i - (source * chunk_choices);
        if (source == round.self() || choice >= args.tokens_in(state.peers.share[source], chunk) * args.top_k) return;
        const auto row = static_cast<std::uint32_t>(chunk == 0 && i == round.lane() ? head : entry_at(chunk, i));
        if (row < args.rows)
          state.leaving[count_up(&state.leaving_count)] = {row, static_cast<std::uint16_t>(source),
                                                           static_cast<std::uint16_t>(choice)};
      });
      round.step.sync();
      round.for_each_tile(state.leaving_count, most_columns * std::uint32_t{sizeof(T)}, Tile<whole>::bytes,
                          [&](std::uint32_t i, std::uint32_t at) {
                            const CombineState::Leaving leaving = state.leaving[i];
                            const Share& theirs = state.peers.share[leaving.source];
                            const std::uint32_t begin = at + (theirs.first_column * std::uint32_t{sizeof(T)});
                            const std::uint32_t end = (theirs.first_column + theirs.columns) * std::uint32_t{sizeof(T)};
                            const std::size_t choice = (args.first_token(theirs, chunk) * args.top_k) + leaving.choice;
                            Tile<whole>::read(own_row(leaving.row), begin, end)
                                .write(state.peers.to[leaving.source].data + (choice * args.row_pitch), begin, end);
                          });
    }

    PEERHEAP_HOST_DEVICE void receive(std::uint32_t chunk, std::uint32_t stamp) const {
      const std::uint32_t tokens = args.tokens_in(share, chunk);
      const std::size_t first_token = args.first_token(share, chunk);
      round.for_each_from_top(tokens * args.top_k, [&](std::uint32_t i) {
        state.terms[i] =
            term_of(route.entry(round.self(), (chunk * chunk_choices) + i), (first_token * args.top_k) + i);
      });
      round.for_each(args.ranks, [&](std::uint32_t rank) {
        if (rank != round.self() && round.wait_for(rank, chunk + 1) != stamp)
          round.step.refuse(device::detail::Reason::bad_route, rank, 0);
      });
      if (!round.step.sync()) return;
      admit_next_kernel();
      const std::uint32_t begin = share.first_column * std::uint32_t{sizeof(T)};
      const std::uint32_t bytes = share.columns * std::uint32_t{sizeof(T)};
      round.for_each_tile(tokens, bytes, Tile<whole>::step, [&](std::uint32_t token, std::uint32_t at) {
        if (at < bytes)
          add_up(&state.terms[std::size_t{token} * args.top_k], first_token + token, begin + at, begin + bytes);
      });
    }

    [[nodiscard]] PEERHEAP_HOST_DEVICE CombineState::Term term_of(std::int32_t entry, std::size_t choice) const {
      const float weight = weight_of<T>(args, choice);
      const auto row = static_cast<std::uint32_t>(entry);
      const std::uint32_t owner = static_cast<std::uint32_t>(Route::no_expert - 1) - row;
      if (row < args.rows) return {own_row(row), weight};
      if (owner >= args.ranks || owner == round.self()) return {nullptr, 0};
      return {state.peers.from[owner].data + (choice * args.row_pitch), weight};
    }

    /// A term with no expert is +0, which leaves a sum that starts from +0 as it is.
    PEERHEAP_HOST_DEVICE void add_up(const CombineState::Term* terms, std::size_t token, std::uint32_t at,
                                     std::uint32_t end) const {
      constexpr std::uint32_t in_flight = 8;
      const std::size_t row_bytes = args.hidden * sizeof(T);
      Floats<T> sum{};
      PEERHEAP_NO_UNROLL
      for (std::uint32_t first = 0; first < args.top_k; first += in_flight) {
        Vector vectors[in_flight];
        PEERHEAP_UNROLL
        for (std::uint32_t i = 0; i < in_flight; ++i) {
          const std::byte* row = first + i < args.top_k ? terms[first + i].row : nullptr;
          vectors[i] = row != nullptr ? Access<whole>::read(row, at, end) : Vector{};
        }
        PEERHEAP_UNROLL
        for (std::uint32_t i = 0; i < in_flight; ++i) {
          if (first + i >= args.top_k) break;
          sum.add(Floats<T>::product(vectors[i], terms[first + i].weight));
          if (args.parts != nullptr)
            Access<whole>::write(vectors[i], args.parts + (((token * args.top_k) + first + i) * row_bytes), at, end);
        }
      }
      Access<whole>::write(sum.rounded(), args.collective.output + (token * row_bytes), at, end);
    }
  };
};

}  // namespace peerheap::kernel::experts
