// Loads, stores and arithmetic on the rows of tokens. Every step rounds alike on a GPU and the CPU.
#pragma once

#include "kernel/float8.hpp"
#include "kernel/lockstep.hpp"
#include "ops/experts/args.hpp"

namespace peerheap::kernel::experts {

using Vector = Chunk<16>;

/// With `whole`, every row starts at a multiple of 16 bytes.
template <bool whole>
struct Access {
  PEERHEAP_HOST_DEVICE static Vector read(const std::byte* row, std::uint32_t at, std::uint32_t end) {
    if (at >= end) return {};
    return whole ? Vector::read(row + at) : Vector::read(row + at, end - at);
  }

  PEERHEAP_HOST_DEVICE static void write(const Vector& value, std::byte* row, std::uint32_t at, std::uint32_t end) {
    if (at < end) whole ? value.write(row + at) : value.write(row + at, end - at);
  }
};

/// One lane's part of a tile of a row, all of whose loads are in flight together.
template <bool whole>
struct Tile {
  static constexpr std::uint32_t in_flight = 4;
  static constexpr std::uint32_t step = Lockstep::size * sizeof(Vector);
  static constexpr std::uint32_t bytes = in_flight * step;

  Vector vectors[in_flight];

  PEERHEAP_HOST_DEVICE static Tile read(const std::byte* row, std::uint32_t at, std::uint32_t end) {
    Tile tile;
    PEERHEAP_UNROLL
    for (std::uint32_t i = 0; i < in_flight; ++i) tile.vectors[i] = Access<whole>::read(row, at + (i * step), end);
    return tile;
  }

  PEERHEAP_HOST_DEVICE void write(std::byte* row, std::uint32_t at, std::uint32_t end) const {
    PEERHEAP_UNROLL
    for (std::uint32_t i = 0; i < in_flight; ++i) Access<whole>::write(vectors[i], row, at + (i * step), end);
  }
};

/// A product that is rounded before anything is added to it.
PEERHEAP_HOST_DEVICE float times(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// A vector's values in fp32.
template <class T>
struct Floats {
  static constexpr std::uint32_t count = sizeof(Vector) / sizeof(T);

  float at[count];

  PEERHEAP_HOST_DEVICE static Floats of(const Vector& vector) {
    struct Narrow {
      T at[count];
    };
    const auto narrow = same_bits<Narrow>(vector);
    Floats wide;
    PEERHEAP_UNROLL
    for (std::uint32_t i = 0; i < count; ++i) wide.at[i] = to_float(narrow.at[i]);
    return wide;
  }

  PEERHEAP_HOST_DEVICE static Floats product(const Vector& vector, float weight) {
    Floats wide = of(vector);
    PEERHEAP_UNROLL
    for (float& value : wide.at) value = times(value, weight);
    return wide;
  }

  PEERHEAP_HOST_DEVICE void add(const Floats& other) {
    PEERHEAP_UNROLL
    for (std::uint32_t i = 0; i < count; ++i) at[i] += other.at[i];
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE Vector rounded() const {
    if constexpr (std::is_same_v<T, float>) {
      return same_bits<Vector>(*this);
    } else {
      Vector vector;
      PEERHEAP_UNROLL
      for (std::size_t i = 0; i < count / 2; ++i) vector.word[i] = narrow_pair<T>(at[2 * i], at[(2 * i) + 1]);
      return vector;
    }
  }
};

template <class T>
PEERHEAP_HOST_DEVICE float weight_of(const Args& args, std::size_t choice) {
  if (!args.has_weights) return 1;
  return args.weights_are_float32 ? reinterpret_cast<const float*>(args.weights)[choice]
                                  : to_float(reinterpret_cast<const T*>(args.weights)[choice]);
}

/// One lane's part of a group of values in e4m3, and the group's scale: its largest magnitude, at least 1e-12, times
/// the float nearest to 1 / 448.
template <class T, bool whole>
class Quantized {
 public:
  static constexpr std::uint32_t group_bytes = scale_group * sizeof(T);
  static constexpr std::uint32_t lanes = Lockstep::size > 1 ? group_bytes / sizeof(Vector) : 1;

  /// The group's lanes make it together.
  PEERHEAP_HOST_DEVICE Quantized(const std::byte* group, std::uint32_t lane) : lane_(lane % lanes) {
    Floats<T> values[each];
    auto largest = same_bits<std::uint32_t>(1e-12F);  // as bits, so that a NaN is the largest of all
    for (std::uint32_t i = 0; i < each; ++i) {
      values[i] = Floats<T>::of(Access<whole>::read(group, (lane_ + i) * 16, group_bytes));
      PEERHEAP_UNROLL
      for (const float value : values[i].at) largest = most(largest, same_bits<std::uint32_t>(value) & 0x7FFFFFFF);
    }
#if defined(__CUDA_ARCH__)
    largest = __reduce_max_sync((~0U >> (warp_size - lanes)) << (lane % warp_size - lane_), largest);
#endif
    scale_ = same_bits<float>(largest) * (1.0F / 448);
    for (std::uint32_t i = 0; i < each; ++i) {
      PEERHEAP_UNROLL
      for (std::size_t word = 0; word < Floats<T>::count / 4; ++word) {
        const float* four = &values[i].at[4 * word];
        codes_[i].word[word] =
            quantize_pair(four[0], four[1], scale_) | (quantize_pair(four[2], four[3], scale_) << 16);
      }
    }
  }

  PEERHEAP_HOST_DEVICE void write(std::byte* codes, float* scale) const {
    for (std::uint32_t i = 0; i < each; ++i) codes_[i].write(codes + ((lane_ + i) * sizeof(Codes)));
    if (lane_ == 0) *scale = scale_;
  }

 private:
  using Codes = Chunk<Floats<T>::count>;
  static constexpr std::uint32_t each = group_bytes / sizeof(Vector) / lanes;

  std::uint32_t lane_;
  float scale_;
  Codes codes_[each];
};

}  // namespace peerheap::kernel::experts
