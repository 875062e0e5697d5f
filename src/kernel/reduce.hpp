// The reducing loop that the flag-based algorithms share. It does not synchronise.
#pragma once

#include "kernel/accumulator.hpp"
#include "kernel/chunk.hpp"
#include "kernel/kernel.hpp"
#include "kernel/subgroups.hpp"
#include "kernel/workspace.hpp"

namespace peerheap::kernel {

/// Evenly spaced addresses, one for each rank, except that this rank's may lie elsewhere.
template <class Byte>
struct PerRank {
  Byte* first;
  std::size_t stride;
  Byte* own;

  [[nodiscard]] PEERHEAP_HOST_DEVICE Byte* remote(int rank) const {
    return first + (static_cast<unsigned>(rank) * stride);
  }
  [[nodiscard]] PEERHEAP_HOST_DEVICE Byte* of(int rank, int self) const { return rank == self ? own : remote(rank); }
};

/// What a Reducer may assume of its sources.
enum class Sources : std::uint8_t {
  any,
  symmetric,  ///< this rank's lies in its place among the others
  streaming,  ///< this rank's and its result will not be used again soon
};

/// Reduces `bytes` from every rank's source into this rank's destination, and into the first `copies` other ranks'.
/// Only the two `own` addresses may be unaligned, and they may be the same.
template <class R, Sources kind = Sources::any>
struct Reducer {
  using Vector = Chunk<16>;
  static constexpr std::uint32_t width = sizeof(Vector);

  const Workspace& workspace;
  Arithmetic arithmetic;
  PerRank<const std::byte> sources;
  PerRank<std::byte> destinations;
  int copies;
  int divisor = 0;  // of an average, if the sources are already sums of several ranks

  PEERHEAP_HOST_DEVICE void run(Lanes lanes, std::uint32_t bytes) const {
#if !defined(__CUDA_ARCH__)
    if (lanes.size == 1) return reduce_then_copy(bytes);
#endif
    reduce(lanes, bytes);
  }

 private:
  /// A CPU fills another core's cache lines much faster by memcpy than by small stores, which fetch them first.
  /// All kernels share one copy of this.
  [[gnu::noinline]] [[gnu::flatten]] void reduce_then_copy(std::uint32_t bytes) const {
    constexpr std::uint32_t tile = 32 * 1024;
    const Workspace unaliased = workspace;
    for (std::uint32_t at = 0; at < bytes; at += tile) {
      const std::uint32_t part = bytes - at < tile ? bytes - at : tile;
      const PerRank<const std::byte> from{sources.first + at, sources.stride, sources.own + at};
      Reducer{unaliased, arithmetic, from, {nullptr, 0, destinations.own + at}, 0, divisor}.reduce({0, 1}, part);
      for (int i = 0; i < copies; ++i)
        std::memcpy(destinations.remote(workspace.other(i)) + at, destinations.own + at, part);
    }
  }

  PEERHEAP_HOST_DEVICE void reduce(Lanes lanes, std::uint32_t bytes) const {
    const std::uint32_t first = static_cast<std::uint32_t>(lanes.lane) * width;
    const std::uint32_t step = static_cast<std::uint32_t>(lanes.size) * width;
    const bool aligned = Vector::is_aligned(sources.own) && Vector::is_aligned(destinations.own);
    const std::uint32_t whole = aligned ? bytes / width * width : 0;

    // A block is as fast as the number of loads that it keeps in flight. Registers allow eight a thread.
    if constexpr (R::many) {
      any_ranks<R::batch>(first, step, whole);
    } else {
      few_ranks<R::batch, 8 / R::batch>(first, step, whole);
    }
    ragged(whole + first, step, bytes);
  }

  [[nodiscard]] PEERHEAP_HOST_DEVICE int self() const { return workspace.comm.rank; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int size() const { return workspace.comm.size; }
  [[nodiscard]] PEERHEAP_HOST_DEVICE int terms() const { return divisor != 0 ? divisor : size(); }

  template <int ranks, std::uint32_t vectors>
  PEERHEAP_HOST_DEVICE void few_ranks(std::uint32_t first, std::uint32_t step, std::uint32_t end) const {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; at < end; at += vectors * step) {
      Vector held[vectors][ranks]{};
      PEERHEAP_UNROLL
      for (std::uint32_t v = 0; v < vectors; ++v) {
        if (at + (v * step) < end) read(held[v], 0, at + (v * step));
      }
      PEERHEAP_UNROLL
      for (std::uint32_t v = 0; v < vectors; ++v) {
        if (at + (v * step) >= end) break;
        Accumulator<R, width> total(arithmetic);
        take(total, held[v], 0);
        write(total.result(terms()), at + (v * step));
      }
    }
  }

  template <int batch>
  PEERHEAP_HOST_DEVICE void any_ranks(std::uint32_t first, std::uint32_t step, std::uint32_t end) const {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; at < end; at += step) {
      Accumulator<R, width> total(arithmetic);
      PEERHEAP_NO_UNROLL
      for (int rank = 0; rank < size(); rank += batch) {
        Vector held[batch]{};
        read(held, rank, at);
        take(total, held, rank);
      }
      write(total.result(terms()), at);
    }
  }

  /// For the last few bytes, and for unaligned arrays.
  PEERHEAP_HOST_DEVICE void ragged(std::uint32_t first, std::uint32_t step, std::uint32_t end) const {
    PEERHEAP_NO_UNROLL
    for (std::uint32_t at = first; at < end; at += step) {
      Accumulator<R, width> total(arithmetic);
      PEERHEAP_NO_UNROLL
      for (int rank = 0; rank < size(); ++rank) total.take(rank, Vector::read(sources.of(rank, self()) + at, end - at));
      const Vector result = total.result(terms());
      PEERHEAP_NO_UNROLL
      for (int i = -1; i < copies; ++i) result.write(destinations.of(workspace.other(i), self()) + at, end - at);
    }
  }

  template <int batch>
  PEERHEAP_HOST_DEVICE void read(Vector (&held)[batch], int first_rank, std::uint32_t at) const {
    const std::byte* in_row = sources.remote(first_rank) + at;
    PEERHEAP_UNROLL
    for (int k = 0; k < batch; ++k, in_row += sources.stride) {
      const bool is_own = kind != Sources::symmetric && first_rank + k == self();
      const std::byte* source = is_own ? sources.own + at : in_row;
      if (k >= R::fewest && first_rank + k >= size()) continue;
      held[k] = kind == Sources::streaming ? Vector::read_streaming(source, is_own) : Vector::read(source);
    }
  }

  template <int batch>
  PEERHEAP_HOST_DEVICE void take(Accumulator<R, width>& total, const Vector (&held)[batch], int first_rank) const {
    PEERHEAP_UNROLL
    for (int k = 0; k < batch; ++k) {
      if (k < R::fewest || first_rank + k < size()) total.take(first_rank + k, held[k]);
    }
  }

  PEERHEAP_HOST_DEVICE void write(const Vector& result, std::uint32_t at) const {
    PEERHEAP_NO_UNROLL
    for (int i = 0; i < copies; ++i) result.write(destinations.remote(workspace.other(i)) + at);
    kind == Sources::streaming ? result.write_streaming(destinations.own + at) : result.write(destinations.own + at);
  }
};

}  // namespace peerheap::kernel
