// The arithmetic of residual add and RMSNorm.
//
// A row is cut into tiles of 32 packets. A warp sums the squares of a tile, and a warp sums a row's tiles. Both orders
// depend on the row's width alone, so its bits are the same in any batch and from either kernel.
#pragma once

#include <cmath>

#include "kernel/accumulator.hpp"
#include "kernel/float8.hpp"
#include "kernel/lockstep.hpp"
#include "kernel/packet.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

inline constexpr std::uint32_t norm_tile_bytes = warp_size * packet_payload;

/// The sums of a row's tiles lie in a block's shared memory.
inline constexpr std::size_t norm_row_limit = std::size_t{1024} * norm_tile_bytes;

struct RmsNormArgs {
  Collective collective;
  const std::byte* input;
  const std::byte* residual;
  const std::byte* weight;
  std::byte* new_residual;
  std::size_t rows;
  std::uint32_t row_bytes;
  std::uint32_t tiles;  // in a row; rounded up to an even number
  float epsilon;
  std::byte* fp8_output;  // or null
  const float* fp8_scale;
};

template <class T>
struct NormMath {
  using Payload = Chunk<packet_payload>;
  using Values = Accumulator<Reduction<T, Specialization::sum_of_2>, packet_payload>;

  /// Zeros beyond the row's end.
  PEERHEAP_HOST_DEVICE static Payload read(const std::byte* row, std::uint32_t at, std::uint32_t row_bytes) {
    return at < row_bytes ? Payload::read(row + at, row_bytes - at) : Payload{};
  }

  PEERHEAP_HOST_DEVICE static void write(const Payload& value, std::byte* row, std::uint32_t at,
                                         std::uint32_t row_bytes) {
    if (at < row_bytes) value.write(row + at, row_bytes - at);
  }

  PEERHEAP_HOST_DEVICE static Payload add(const Payload& sum, const Payload& residual) {
    Values total = widen_all(sum);
    total.take(1, residual);
    return total.result(1);
  }

  /// Written so that no compiler has a choice of how to round.
  PEERHEAP_HOST_DEVICE static float add_squares(float total, const Payload& value) {
    Values wide = widen_all(value);
    PEERHEAP_UNROLL
    for (const float x : wide.values().at) {
#if defined(__CUDA_ARCH__)
      total = fmaf(x, x, total);
#else
      total = static_cast<float>((double{x} * x) + total);
#endif
    }
    return total;
  }

  /// What a row is multiplied by. `pair_sum(j)` is the sum of its tiles 2j and 2j + 1.
  template <class PairSum>
  PEERHEAP_HOST_DEVICE static float factor(const RmsNormArgs& args, std::uint32_t lane, PairSum pair_sum) {
    float total = 0;
    PEERHEAP_NO_UNROLL
    for (std::uint32_t pair = lane; pair < args.tiles / 2; pair += Lockstep::size) total += pair_sum(pair);
    const std::uint32_t width = args.row_bytes / sizeof(T);
    const float mean = (Lockstep::sum(total) / static_cast<float>(width)) + args.epsilon;
#if defined(__CUDA_ARCH__)
    return rsqrtf(mean);
#else
    return 1 / std::sqrt(mean);
#endif
  }

  PEERHEAP_HOST_DEVICE static Payload scale(const Payload& value, float factor, const Payload& weight) {
    Values result = widen_all(value);
    Values weights = widen_all(weight);
    PEERHEAP_UNROLL
    for (std::size_t i = 0; i < packet_payload / sizeof(T); ++i)
      result.values().at[i] = result.values().at[i] * factor * weights.values().at[i];
    return result.result(1);
  }

  PEERHEAP_HOST_DEVICE static float fp8_scale(const RmsNormArgs& args) {
    return args.fp8_output != nullptr ? *args.fp8_scale : 1;
  }

  /// `row_start` and `at` are in bytes of the output.
  PEERHEAP_HOST_DEVICE static void write_fp8(const RmsNormArgs& args, const Payload& result, float scale,
                                             std::size_t row_start, std::uint32_t at) {
    if (args.fp8_output == nullptr || at >= args.row_bytes) return;
    constexpr std::size_t count = packet_payload / sizeof(T);
    struct Elements {
      T at[count];
    };
    const auto values = same_bits<Elements>(result);
    Chunk<4> codes{};
    PEERHEAP_UNROLL
    for (std::size_t i = 0; i < count; i += 2)
      codes.word[0] |= quantize_pair(to_float(values.at[i]), to_float(values.at[i + 1]), scale) << (8 * i);
    const std::size_t left = (args.row_bytes - at) / sizeof(T);
    codes.write(args.fp8_output + ((row_start + at) / sizeof(T)), left < count ? left : count);
  }

 private:
  PEERHEAP_HOST_DEVICE static Values widen_all(const Payload& value) {
    Values values;
    values.take(0, value);
    return values;
  }
};

}  // namespace peerheap::kernel
