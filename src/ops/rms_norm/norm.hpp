// The residual add and the RMSNorm for larger batches, after an all-reduce that has left its sums in the output.
#pragma once

#include "ops/rms_norm/tile.hpp"

namespace peerheap::kernel {

/// With `whole`, every row starts at a multiple of a packet's size. The checks for the others would be most of the
/// code, and a call is so short that fetching it counts.
enum class RowAlignment : std::uint8_t { whole, any };

/// A block takes a row at a time.
template <class T, RowAlignment alignment>
struct RmsNorm {
  using Args = RmsNormArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    float* sums = group.template shared<Sums>().of_tile;
    const std::uint32_t lane = static_cast<std::uint32_t>(group.lane()) % Lockstep::size;
    const std::uint32_t first = static_cast<std::uint32_t>(group.lane()) / Lockstep::size;
    const std::uint32_t warps = static_cast<std::uint32_t>(group.size()) / Lockstep::size;
    const Walk walk{warps * norm_tile_bytes, args.row_bytes};
    const std::uint32_t start = (first * norm_tile_bytes) + (lane * width);
    const auto for_each_packet = [&](std::uint32_t tile, auto job) {
      PEERHEAP_NO_UNROLL
      for (std::uint32_t i = 0; i < warp_size; i += Lockstep::size)
        job((tile * norm_tile_bytes) + ((lane + i) * width));
    };

    wait_for_stream(start, walk.step);
    admit_next_kernel();  // this kernel waits for nobody
    const float fp8_scale = Math::fp8_scale(args);
    const Lot first_weights = walk.read(args.weight, start);
    PEERHEAP_NO_UNROLL
    for (std::size_t row = static_cast<unsigned>(grid.block); row < args.rows;
         row += static_cast<unsigned>(grid.blocks)) {
      std::byte* output = args.collective.output + (row * args.row_bytes);
      std::byte* new_residual = args.new_residual + (row * args.row_bytes);
      Lot first_values{};  // on a GPU, all of a row of up to 16 KiB
      PEERHEAP_NO_UNROLL
      for (std::uint32_t tile = first; tile < args.tiles; tile += in_flight * warps) {
        float squares[in_flight]{};
        for_each_packet(tile, [&](std::uint32_t at) {
          Lot values = walk.read(output, at);
          const Lot residuals = walk.read(args.residual + (row * args.row_bytes), at);
          PEERHEAP_UNROLL
          for (std::uint32_t k = 0; k < in_flight; ++k) {
            values.at[k] = Math::add(values.at[k], residuals.at[k]);
            squares[k] = Math::add_squares(squares[k], values.at[k]);
          }
          walk.write(values, new_residual, at);
          if (at == start) first_values = values;
        });
        PEERHEAP_UNROLL
        for (float& sum : squares) sum = Lockstep::sum(sum);
        PEERHEAP_UNROLL
        for (std::uint32_t k = 0; k < in_flight; ++k) {
          if (lane == 0 && tile + (k * warps) < args.tiles) sums[tile + (k * warps)] = squares[k];
        }
      }
      group.sync();
      const float factor =
          Math::factor(args, lane, [&](std::size_t pair) { return sums[2 * pair] + sums[(2 * pair) + 1]; });
      PEERHEAP_NO_UNROLL
      for (std::uint32_t tile = first; tile < args.tiles; tile += in_flight * warps) {
        for_each_packet(tile, [&](std::uint32_t at) {
          Lot values = at == start ? first_values : walk.read(new_residual, at);
          const Lot weights = at == start ? first_weights : walk.read(args.weight, at);
          PEERHEAP_UNROLL
          for (std::uint32_t k = 0; k < in_flight; ++k) values.at[k] = Math::scale(values.at[k], factor, weights.at[k]);
          walk.write(values, output, at);
          if (args.fp8_output == nullptr) return;
          PEERHEAP_UNROLL
          for (std::uint32_t k = 0; k < in_flight; ++k)
            Math::write_fp8(args, values.at[k], fp8_scale, row * args.row_bytes, at + (k * walk.step));
        });
      }
      group.sync();
    }
  }

 private:
  using Math = NormMath<T>;
  using Payload = typename Math::Payload;
  static constexpr std::uint32_t width = packet_payload;
  static constexpr std::uint32_t in_flight = 4;

  struct Sums {
    float of_tile[norm_row_limit / norm_tile_bytes];
  };

  /// The same place in a warp's next few tiles.
  struct Lot {
    Payload at[in_flight];
  };

  struct Walk {
    std::uint32_t step;
    std::uint32_t end;

    [[nodiscard]] PEERHEAP_HOST_DEVICE Lot read(const std::byte* row, std::uint32_t at) const {
      Lot lot;
      PEERHEAP_UNROLL
      for (Payload& value : lot.at) {
        if constexpr (alignment == RowAlignment::whole) {
          value = at < end ? Payload::read(row + at) : Payload{};
        } else {
          value = Math::read(row, at, end);
        }
        at += step;
      }
      return lot;
    }

    PEERHEAP_HOST_DEVICE void write(const Lot& lot, std::byte* row, std::uint32_t at) const {
      PEERHEAP_UNROLL
      for (const Payload& value : lot.at) {
        if constexpr (alignment == RowAlignment::whole) {
          if (at < end) value.write(row + at);
        } else {
          Math::write(value, row, at, end);
        }
        at += step;
      }
    }
  };
};

}  // namespace peerheap::kernel
