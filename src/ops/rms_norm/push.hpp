// An all-reduce, a residual add and an RMSNorm in one launch. tile.hpp has the arithmetic.
#pragma once

#include "kernel/packet_sum.hpp"
#include "kernel/subgroups.hpp"
#include "ops/rms_norm/tile.hpp"

namespace peerheap::kernel {

/// For batches that fit the inbox. Ranks exchange their inputs as in ops/all_reduce/push.hpp.
///
/// A row is spread over many blocks. The warp that has a tile alone writes its sum of squares, under the step's flag,
/// to the one inbox slot that no peer writes: this rank's own. Each thread reads back only what it wrote itself.
template <class R>
struct AllReduceRmsNormPush {
  using Args = RmsNormArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const Workspace& workspace = args.collective.workspace;
    const Handle& comm = workspace.comm;
    const Lanes all = data_lanes(group, grid);
    const auto tiles = static_cast<std::uint32_t>(args.rows * args.tiles);
    const std::uint32_t lane = static_cast<std::uint32_t>(all.lane) % Lockstep::size;
    const std::uint32_t stride = static_cast<std::uint32_t>(all.size) / Lockstep::size;
    const Tile first = Tile::number(all.lane < 0 ? tiles : static_cast<std::uint32_t>(all.lane) / Lockstep::size, args);
    const auto for_each_tile = [&](auto job) {
      PEERHEAP_NO_UNROLL
      for (Tile tile = first; tile.serial < tiles;) {
        job(tile);
        if (tile.serial + stride >= tiles) break;
        tile = Tile::number(tile.serial + stride, args);
      }
    };
    const auto for_each_packet = [&](auto job) {
      PEERHEAP_NO_UNROLL
      for (std::uint32_t i = 0; i < warp_size; i += Lockstep::size) job((lane + i) * width);
    };
    const auto read = [&](const std::byte* array, const Tile& tile, std::uint32_t at) {
      return Math::read(array + tile.row_start, tile.begin + at, args.row_bytes);
    };
    const PacketSum<R> sum(workspace, 0);

    Payload head{};
    const auto read_head = [&] {
      if (first.serial < tiles) head = read(args.input, first, lane * width);
    };
    auto step = Step<G>::after_stream(group, grid, args.collective, read_head, first.row_start, first.begin);
    const auto own = [&](const Tile& tile, std::uint32_t at) {
      return tile.serial == first.serial && at == lane * width ? head : read(args.input, tile, at);
    };
    const auto place = [&](const Tile& tile, std::uint32_t at) { return (tile.serial * norm_tile_bytes) + at; };
    auto* sums = comm.here<WordPair>(workspace.inbox(step.parity(), comm.rank));

    for_each_tile([&](const Tile& tile) {
      for_each_packet([&](std::uint32_t at) {
        if (step.ok()) sum.send(step, workspace.peers, place(tile, at), own(tile, at));
      });
    });
    step.post_call();
    step.check_calls();

    // A thread that has failed goes on with the others of its warp. Its results are overwritten.
    for_each_tile([&](const Tile& tile) {
      float squares = 0;
      for_each_packet([&](std::uint32_t at) {
        const Payload residual = read(args.residual, tile, at);
        Accumulator<R, width> total;
        sum.receive(step, place(tile, at), own(tile, at), total);
        const Payload value = Math::add(total.result(comm.size), residual);
        Math::write(value, args.new_residual + tile.row_start, tile.begin + at, args.row_bytes);
        squares = Math::add_squares(squares, value);
      });
      const Word word = step.flag().wrap(same_bits<std::uint32_t>(Lockstep::sum(squares))).first;
      if (lane == 0) store<Order::relaxed>(reinterpret_cast<Word*>(sums) + tile.serial, word);
    });

    for_each_tile([&](const Tile& tile) {
      const auto operands = [&](std::uint32_t at) {
        return Operands{read(args.new_residual, tile, at), Math::read(args.weight, tile.begin + at, args.row_bytes)};
      };
      const float fp8_scale = Math::fp8_scale(args);
      const Operands early = operands(lane * width);
      const float factor = Math::factor(args, lane, [&](std::uint32_t pair) {
        const WordPair* word = sums + (tile.row * (args.tiles / 2)) + pair;
        const WordPair got = step.wait_for_packet(comm.rank, word, step.flag());
        return same_bits<float>(static_cast<std::uint32_t>(got.first)) +
               same_bits<float>(static_cast<std::uint32_t>(got.second));
      });
      for_each_packet([&](std::uint32_t at) {
        const Operands these = at == lane * width ? early : operands(at);
        const Payload result = Math::scale(these.value, factor, these.weight);
        Math::write(result, args.collective.output + tile.row_start, tile.begin + at, args.row_bytes);
        Math::write_fp8(args, result, fp8_scale, tile.row_start, tile.begin + at);
      });
    });

    if (!step.finish([&](int sender) { return std::size_t{sender == comm.rank ? tiles / 2 : tiles * warp_size}; }))
      return;
    fill_with_nan(lanes_of(group), args.new_residual, args.collective.nan_bytes);
    if (args.fp8_output != nullptr)
      fill_with_nan(lanes_of(group), args.fp8_output, args.collective.nan_bytes / sizeof(typename R::Element));
  }

 private:
  using Math = NormMath<typename R::Element>;
  using Payload = typename Math::Payload;
  static constexpr std::uint32_t width = packet_payload;

  struct Operands {
    Payload value;
    Payload weight;
  };

  struct Tile {
    std::uint32_t serial;
    std::uint32_t row;
    std::uint32_t row_start;
    std::uint32_t begin;  // within the row

    PEERHEAP_HOST_DEVICE static Tile number(std::uint32_t index, const Args& args) {
      const std::uint32_t row = index / args.tiles;
      return {index, row, row * args.row_bytes, (index - (row * args.tiles)) * norm_tile_bytes};
    }
  };
};

}  // namespace peerheap::kernel
