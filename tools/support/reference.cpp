#include "support/reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "base/data_types.hpp"
#include "kernel/float8.hpp"

namespace peerheap::support {
namespace {

template <class Function>
auto with_type(DataType type, Function function) {
  if (type == DataType::byte) return function(std::int8_t{});
  return visit_real(real_type(type), [&]<class T>() { return function(T{}); });
}

template <class T>
auto get(const Bytes& bytes, std::size_t index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof(T)], sizeof(T));
  if constexpr (kernel::is_narrow_float<T> || kernel::is_float8<T>) {
    return kernel::widen(value);
  } else {
    return value;
  }
}

template <class T, class Wide>
void set(Bytes& bytes, std::size_t index, Wide wide) {
  T value;
  if constexpr (kernel::is_narrow_float<T>) {
    value = T{static_cast<std::uint16_t>(kernel::narrow<T>(static_cast<float>(wide)))};
  } else if constexpr (kernel::is_float8<T>) {
    value = kernel::to_float8<T>(static_cast<float>(wide));
  } else {
    value = static_cast<T>(wide);
  }
  std::memcpy(&bytes[index * sizeof(T)], &value, sizeof(T));
}

template <class Wide>
Wide combine(ReduceOp op, Wide a, Wide b) {
  if constexpr (std::is_integral_v<Wide>) {
    Wide result{};
    if (op == ReduceOp::min || op == ReduceOp::max) return op == ReduceOp::min ? std::min(a, b) : std::max(a, b);
    (void)(op == ReduceOp::product ? __builtin_mul_overflow(a, b, &result) : __builtin_add_overflow(a, b, &result));
    return result;
  } else {
    if (op != ReduceOp::min && op != ReduceOp::max) return op == ReduceOp::product ? a * b : a + b;
    if (std::isnan(a) || std::isnan(b)) return NAN;
    const auto below = [](Wide x, Wide y) { return x < y || (x == y && std::signbit(x) && !std::signbit(y)); };
    return op == ReduceOp::min ? std::min(a, b, below) : std::max(a, b, below);
  }
}

constexpr std::size_t long_period = 8191;

Bytes repeat(const Bytes& tile, std::size_t bytes) {
  Bytes whole(bytes);
  for (std::size_t at = 0; at < bytes; at += tile.size())
    std::memcpy(&whole[at], tile.data(), std::min(tile.size(), bytes - at));
  return whole;
}

}  // namespace

Bytes random_values(DataType type, std::size_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(count * size_of(type));
  with_type(type, [&]<class T>(T /*tag*/) {
    for (std::size_t i = 0; i < bytes.size() / sizeof(T); ++i) {
      const std::uint64_t bits = random();
      if constexpr (std::is_integral_v<T>) {
        set<T>(bytes, i, bits);
      } else {
        constexpr std::uint64_t sign_and_mantissa = 0x800F'FFFF'FFFF'FFFF;
        set<T>(bytes, i, std::bit_cast<double>((bits & sign_and_mantissa) | ((1021 + ((bits >> 52) % 4)) << 52)));
      }
    }
  });
  return bytes;
}

std::vector<double> to_doubles(DataType type, const Bytes& values) {
  std::vector<double> wide(values.size() / size_of(real_type(type)));
  with_type(type, [&]<class T>(T /*tag*/) {
    for (std::size_t i = 0; i < wide.size(); ++i) wide[i] = static_cast<double>(get<T>(values, i));
  });
  return wide;
}

Bytes from_doubles(DataType type, const std::vector<double>& values) {
  Bytes bytes(values.size() * size_of(real_type(type)));
  with_type(type, [&]<class T>(T /*tag*/) {
    for (std::size_t i = 0; i < values.size(); ++i) set<T>(bytes, i, values[i]);
  });
  return bytes;
}

Bytes reduce_in_order(DataType type, ReduceOp op, std::span<const Bytes> inputs, std::size_t terms) {
  Bytes result(inputs.front().size());
  with_type(type, [&]<class T>(T /*tag*/) {
    for (std::size_t i = 0; i < result.size() / sizeof(T); ++i) {
      auto total = get<T>(inputs.front(), i);
      for (const Bytes& input : inputs.subspan(1)) total = combine(op, total, get<T>(input, i));
      set<T>(
          result, i,
          op == ReduceOp::average ? total / static_cast<decltype(+total)>(terms != 0 ? terms : inputs.size()) : total);
    }
  });
  return result;
}

Bytes reduce_like(const Communicator& comm, DataType type, ReduceOp op, std::span<const Bytes> inputs) {
  if (comm.machines() == 1) return reduce_in_order(type, op, inputs);
  std::vector<std::vector<Bytes>> by_machine(static_cast<std::size_t>(comm.machines()));
  for (int rank = 0; const Bytes& input : inputs)
    by_machine[static_cast<std::size_t>(comm.machine_of(rank++))].push_back(input);
  std::vector<Bytes> partials;
  partials.reserve(by_machine.size());
  for (const auto& own : by_machine)
    partials.push_back(reduce_in_order(type, op == ReduceOp::average ? ReduceOp::sum : op, own));
  return reduce_in_order(type, op, partials, inputs.size());
}

double reordering_tolerance(DataType type, int ranks) {
  if (!is_floating(type)) return 0;
  if (size_of(type) == 1) return ranks * ranks;
  return ranks * ranks * (size_of(type) == 2 ? 0x1p-6 : 0x1p-21);
}

std::size_t first_difference(DataType type, const Bytes& expected, const Bytes& actual, double tolerance) {
  const std::size_t count = expected.size() / size_of(type);
  if (count == 0 || std::memcmp(expected.data(), actual.data(), expected.size()) == 0) return count;
  return with_type(type, [&]<class T>(T /*tag*/) {
    for (std::size_t i = 0; i < expected.size() / sizeof(T); ++i) {
      if (std::memcmp(&expected[i * sizeof(T)], &actual[i * sizeof(T)], sizeof(T)) == 0) continue;
      const auto a = static_cast<double>(get<T>(expected, i));
      const auto b = static_cast<double>(get<T>(actual, i));
      if (!(std::isnan(a) && std::isnan(b)) && !(std::abs(a - b) < tolerance)) return i * sizeof(T) / size_of(type);
    }
    return count;
  });
}

Sample Sample::alone(DataType type, std::size_t count, std::uint64_t seed) {
  const Bytes values =
      repeat(random_values(type, std::min(count, long_period), seed * rank_limit), count * size_of(type));
  return {values, values};
}

Sample Sample::make(DataType type, ReduceOp op, std::size_t count, const Communicator& comm, std::uint64_t seed) {
  const int rank = comm.rank();
  const int ranks = comm.size();
  const std::size_t period = ranks > 8 ? 509 : long_period;
  std::vector<Bytes> inputs(static_cast<std::size_t>(ranks));
  for (std::size_t peer = 0; peer < inputs.size(); ++peer) {
    inputs[peer] = random_values(type, std::min(count, period), (seed * rank_limit) + peer);
  }
  const std::size_t bytes = count * size_of(type);
  return {repeat(inputs[static_cast<std::size_t>(rank)], bytes), repeat(reduce_like(comm, type, op, inputs), bytes)};
}

}  // namespace peerheap::support
