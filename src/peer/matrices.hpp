// Copies and sums of many pitched matrices in one launch. The table travels in the launch's arguments, so nothing is
// uploaded or kept. These kernels wait for nobody, and have a block for each tile.
#pragma once

#include "kernel/accumulator.hpp"
#include "kernel/kernel.hpp"

namespace peerheap::kernel {

/// The units of a tile, for each of a GPU's threads.
inline constexpr std::uint32_t units_in_flight = 4;
inline constexpr std::uint32_t tile_units = units_in_flight * block_threads;

/// A matrix is counted in units, row by row. This finds the units of one tile with one long division.
class TilePlaces {
 public:
  struct Place {
    std::size_t row;
    std::size_t column;
  };

  PEERHEAP_HOST_DEVICE TilePlaces(std::size_t tile, std::size_t width)
      : width_(width), row_(tile * tile_units / width), column_((tile * tile_units) - (row_ * width)) {}

  [[nodiscard]] PEERHEAP_HOST_DEVICE Place of(std::uint32_t unit) const {
    const std::size_t column = column_ + unit;
    std::uint32_t rows = column < width_ ? 0 : 1;
    if (width_ < tile_units) rows = static_cast<std::uint32_t>(column) / static_cast<std::uint32_t>(width_);
    return {row_ + rows, column - (rows * width_)};
  }

 private:
  std::size_t width_;
  std::size_t row_;
  std::size_t column_;
};

struct MatrixCopy {
  std::byte* destination;
  const std::byte* source;
  std::size_t destination_pitch;
  std::size_t source_pitch;
  std::size_t width;  // in units
  std::size_t rows;
  std::uint32_t first_tile;
  std::uint32_t unit_bytes;  // 16, 4, 2 or 1; it divides the addresses and the pitches
};

/// CUDA takes 4 KiB of arguments faster than the 32 KiB that are its limit.
inline constexpr std::uint32_t few_copies = 64;
inline constexpr std::uint32_t many_copies = 512;

template <std::uint32_t capacity>
struct CopyMatrices {
  struct Args {
    std::uint32_t count;
    MatrixCopy copies[capacity];
  };

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    const auto tile = static_cast<std::uint32_t>(grid.block);
    std::uint32_t index = 0;
    PEERHEAP_UNROLL
    for (std::uint32_t step = capacity / 2; step > 0; step /= 2) {
      if (index + step < args.count && args.copies[index + step].first_tile <= tile) index += step;
    }
    const MatrixCopy& job = args.copies[index];
    const TilePlaces places(tile - job.first_tile, job.width);
    wait_for_stream();
    if (job.unit_bytes == 16) return move<Chunk<16>>(lanes_of(group), job, places);
    if (job.unit_bytes == 4) return move<std::uint32_t>(lanes_of(group), job, places);
    job.unit_bytes == 2 ? move<std::uint16_t>(lanes_of(group), job, places)
                        : move<std::uint8_t>(lanes_of(group), job, places);
  }

 private:
  template <class Unit>
  PEERHEAP_HOST_DEVICE static void move(Lanes lanes, const MatrixCopy& job, const TilePlaces& places) {
    PEERHEAP_NO_UNROLL
    for (auto first = static_cast<std::uint32_t>(lanes.lane); first < block_threads;
         first += static_cast<std::uint32_t>(lanes.size)) {
      Unit held[units_in_flight];
      Unit* to[units_in_flight];
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < units_in_flight; ++k) {
        const auto [row, column] = places.of(first + (k * block_threads));
        to[k] = row < job.rows ? reinterpret_cast<Unit*>(job.destination + (row * job.destination_pitch)) + column
                               : nullptr;
        held[k] =
            row < job.rows ? reinterpret_cast<const Unit*>(job.source + (row * job.source_pitch))[column] : Unit{};
      }
      PEERHEAP_UNROLL
      for (std::uint32_t k = 0; k < units_in_flight; ++k) {
        if (to[k] != nullptr) *to[k] = held[k];
      }
    }
  }
};

inline constexpr std::uint32_t addend_limit = 201;

struct SumInput {
  const std::byte* data;
  std::size_t pitch;
};

/// A unit is 16 bytes, or what is left of a row. The first addend may be the output.
struct SumMatricesArgs {
  std::byte* output;
  std::size_t pitch;
  std::size_t row_bytes;
  std::size_t rows;
  std::uint32_t count;
  SumInput addends[addend_limit];
};

template <class R>
struct SumMatrices {
  using Args = SumMatricesArgs;

  template <Group G>
  PEERHEAP_HOST_DEVICE static void run(const G& group, Grid grid, const Args& args) {
    using Vector = Chunk<16>;
    constexpr std::uint32_t batch = R::batch;
    const TilePlaces places(static_cast<unsigned>(grid.block), (args.row_bytes + 15) / 16);
    wait_for_stream();
    PEERHEAP_NO_UNROLL
    for (auto unit = static_cast<std::uint32_t>(group.lane()); unit < tile_units;
         unit += static_cast<std::uint32_t>(group.size())) {
      const TilePlaces::Place place = places.of(unit);
      if (place.row >= args.rows) break;
      const std::size_t at = place.column * 16;
      Accumulator<R, 16> total;
      PEERHEAP_NO_UNROLL
      for (std::uint32_t first = 0; first < args.count; first += batch) {
        Vector held[batch]{};
        PEERHEAP_UNROLL
        for (std::uint32_t k = 0; k < batch; ++k) {
          if (first + k >= args.count) break;
          const SumInput& addend = args.addends[first + k];
          held[k] = Vector::read(addend.data + (place.row * addend.pitch) + at, args.row_bytes - at);
        }
        PEERHEAP_UNROLL
        for (std::uint32_t k = 0; k < batch; ++k) {
          if (first + k < args.count) total.take(static_cast<int>(first + k), held[k]);
        }
      }
      total.result(1).write(args.output + (place.row * args.pitch) + at, args.row_bytes - at);
    }
  }
};

}  // namespace peerheap::kernel
