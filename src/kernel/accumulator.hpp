// The arithmetic of a reduction. Every algorithm feeds it the ranks in order, which is why all give the same bits.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/data_types.hpp"
#include "kernel/chunk.hpp"
#include "kernel/float8.hpp"
#include "peerheap/reduce_op.hpp"

namespace peerheap::kernel {

/// The forms that each reducing kernel is compiled in. A small call is so short that its instructions count, and those
/// for absent ranks would be most of them. The last form takes any operation and any number of ranks.
enum class Specialization : std::uint8_t { sum_of_2, sum_of_4, sum_of_8, any };

/// A kernel that is compiled for one type reads only `op`.
struct Arithmetic {
  ReduceOp op = ReduceOp::sum;
  DataType type = DataType::byte;
};

template <class T, Specialization specialization>
struct Reduction {
  using Element = T;
  static constexpr bool sum_only = specialization != Specialization::any;

  /// How many ranks' data a thread loads at once, and whether there may be more ranks than that.
  static constexpr int batch = specialization == Specialization::any ? 4 : 2 << static_cast<int>(specialization);
  static constexpr bool many = specialization == Specialization::any;

  /// The fewest ranks in a batch, since fewer would have taken the form before.
  static constexpr int fewest = many || batch == 2 ? 1 : (batch / 2) + 1;
};

/// An unsigned type that C++ does not promote to `int`.
template <class Integer>
using Wrapping = std::conditional_t<sizeof(Integer) == 8, std::uint64_t, std::uint32_t>;

template <class Wide>
PEERHEAP_HOST_DEVICE Wide wrapping_add(Wide a, Wide b) {
  if constexpr (std::is_integral_v<Wide>) {
    return static_cast<Wide>(static_cast<Wrapping<Wide>>(a) + static_cast<Wrapping<Wide>>(b));
  } else {
    return a + b;
  }
}

template <class Wide>
PEERHEAP_HOST_DEVICE Wide wrapping_multiply(Wide a, Wide b) {
  if constexpr (std::is_integral_v<Wide>) {
    return static_cast<Wide>(static_cast<Wrapping<Wide>>(a) * static_cast<Wrapping<Wide>>(b));
  } else {
    return a * b;
  }
}

/// The smaller or the larger of two values. A NaN wins, and -0 is below +0.
template <class Wide>
PEERHEAP_HOST_DEVICE Wide extreme(Wide a, Wide b, bool smaller) {
  bool a_is_below = a < b;
  if constexpr (std::is_floating_point_v<Wide>) {
    using Bits = std::conditional_t<sizeof(Wide) == 4, std::int32_t, std::int64_t>;
    if (a == b) {
      a_is_below = same_bits<Bits>(a) < 0;
    } else if (!a_is_below && !(b < a)) {
      return a + b;  // one of them is NaN
    }
  }
  return a_is_below == smaller ? a : b;
}

template <class R, std::size_t size>
class Accumulator {
  using T = typename R::Element;
  using Wide = std::conditional_t<is_narrow_float<T> || is_float8<T>, float, T>;
  static constexpr int count = size / sizeof(T);
  struct Values {
    Wide at[count];
  };

 public:
  PEERHEAP_HOST_DEVICE explicit Accumulator(Arithmetic arithmetic = {}) : op_(arithmetic.op) {}

  /// Rank 0's values are taken as they are, since starting from zero would turn a sum of -0 into +0.
  PEERHEAP_HOST_DEVICE void take(int rank, const Chunk<size>& chunk) {
    const Values next = unpack(chunk);
    if (rank == 0) {
      total_ = next;
    } else if (R::sum_only || op_ == ReduceOp::sum || op_ == ReduceOp::average) {
      combine(next, [](Wide a, Wide b) { return wrapping_add(a, b); });
    } else if (op_ == ReduceOp::product) {
      combine(next, [](Wide a, Wide b) { return wrapping_multiply(a, b); });
    } else {
      combine(next, [smaller = op_ == ReduceOp::min](Wide a, Wide b) { return extreme(a, b, smaller); });
    }
  }

  PEERHEAP_HOST_DEVICE Chunk<size> result(int ranks) {
    if (!R::sum_only && op_ == ReduceOp::average) {
      using Promoted = decltype(+Wide{});  // the number of ranks may not fit 8 bits
      combine(total_, [ranks](Wide a, Wide) { return static_cast<Wide>(a / static_cast<Promoted>(ranks)); });
    }
    if constexpr (is_narrow_float<T>) {
      Chunk<size> chunk;
      PEERHEAP_UNROLL
      for (int i = 0; i < count / 2; ++i) chunk.word[i] = narrow_pair<T>(total_.at[i], total_.at[i + (count / 2)]);
      return chunk;
    } else if constexpr (is_float8<T>) {
      T narrow[count];
      PEERHEAP_UNROLL
      for (int i = 0; i < count; ++i) narrow[i] = to_float8<T>(total_.at[i]);
      return same_bits<Chunk<size>>(narrow);
    } else {
      return same_bits<Chunk<size>>(total_);
    }
  }

  /// For keeping the running total elsewhere.
  PEERHEAP_HOST_DEVICE Values& values() { return total_; }

 private:
  /// The low halves of the words come first and then the high ones, which a CPU compiler can vectorise.
  PEERHEAP_HOST_DEVICE static Values unpack(const Chunk<size>& chunk) {
    if constexpr (is_narrow_float<T>) {
      Values values;
      PEERHEAP_UNROLL
      for (int i = 0; i < count / 2; ++i) {
        values.at[i] = widen(T{static_cast<std::uint16_t>(chunk.word[i])});
        values.at[i + (count / 2)] = widen(T{static_cast<std::uint16_t>(chunk.word[i] >> 16)});
      }
      return values;
    } else if constexpr (is_float8<T>) {
      Values values;
      PEERHEAP_UNROLL
      for (int i = 0; i < count; ++i)
        values.at[i] = widen(T{static_cast<std::uint8_t>(chunk.word[i / 4] >> (i % 4 * 8))});
      return values;
    } else {
      return same_bits<Values>(chunk);
    }
  }

  template <class Function>
  PEERHEAP_HOST_DEVICE void combine(const Values& next, Function function) {
    PEERHEAP_UNROLL
    for (int i = 0; i < count; ++i) total_.at[i] = function(total_.at[i], next.at[i]);
  }

  Values total_{};
  ReduceOp op_;
};

/// The types that are not basic share one kernel, which finds its type at run time. A kernel for each would double the
/// build's time.
struct AnyType;
using AnyReduction = Reduction<AnyType, Specialization::any>;

template <std::size_t size>
class Accumulator<AnyReduction, size> {
 public:
  PEERHEAP_HOST_DEVICE explicit Accumulator(Arithmetic arithmetic) : arithmetic_(arithmetic) {}

  PEERHEAP_HOST_DEVICE void take(int rank, const Chunk<size>& chunk) {
    total_ = taken(arithmetic_, total_, rank, chunk);
  }
  PEERHEAP_HOST_DEVICE Chunk<size> result(int ranks) { return finished(arithmetic_, total_, ranks); }

 private:
  /// Room for the values of any type's accumulator.
  struct Total {
    std::uint32_t word[size];
  };

  template <class T>
  PEERHEAP_HOST_DEVICE static auto resume(Arithmetic arithmetic, const Total& total) {
    Accumulator<Reduction<T, Specialization::any>, size> typed(arithmetic);
    static_assert(sizeof(typed.values()) <= sizeof(Total));
    std::memcpy(&typed.values(), &total, sizeof(typed.values()));
    return typed;
  }

  // All kernels share one copy of these two.
  PEERHEAP_OUT_OF_LINE static Total taken(Arithmetic arithmetic, Total total, int rank, Chunk<size> chunk) {
    visit_real(arithmetic.type, [&]<class T>() {
      auto typed = resume<T>(arithmetic, total);
      typed.take(rank, chunk);
      std::memcpy(&total, &typed.values(), sizeof(typed.values()));
    });
    return total;
  }

  PEERHEAP_OUT_OF_LINE static Chunk<size> finished(Arithmetic arithmetic, Total total, int ranks) {
    return visit_real(arithmetic.type, [&]<class T>() { return resume<T>(arithmetic, total).result(ranks); });
  }

  Total total_{};
  Arithmetic arithmetic_;
};

}  // namespace peerheap::kernel
