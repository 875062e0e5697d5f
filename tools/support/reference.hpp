// Random inputs that any rank can make for any other, and what reducing them must give, by the plainest loops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "peerheap/all_reduce.hpp"

namespace peerheap::support {

using Bytes = std::vector<std::byte>;

/// Floats of both signs from 1/4 to 4, with every mantissa bit random, so that the order of a sum shows in its result.
/// Integers and bytes have all bits random.
Bytes random_values(DataType type, std::size_t count, std::uint64_t seed);

/// Between elements of a type and doubles. A complex number is two, and short floats are rounded by way of fp32.
std::vector<double> to_doubles(DataType type, const Bytes& values);
Bytes from_doubles(DataType type, const std::vector<double>& values);

/// An average divides by `terms`, or else by the number of inputs.
Bytes reduce_in_order(DataType type, ReduceOp op, std::span<const Bytes> inputs, std::size_t terms = 0);

/// As the communicator does it, from each rank's input: within each machine, and then the machines in order.
Bytes reduce_like(const Communicator& comm, DataType type, ReduceOp op, std::span<const Bytes> inputs);

/// How far a sum of `random_values` may be from the reference, if it is in another order and rounded at each step.
double reordering_tolerance(DataType type, int ranks);

/// The index of the first element that differs by more than `tolerance`, or the count if there is none.
/// With no tolerance it compares bits, except that all NaNs are alike.
std::size_t first_difference(DataType type, const Bytes& expected, const Bytes& actual, double tolerance = 0);

/// Inputs and result of one all-reduce. Long arrays repeat with a prime period, which keeps them quick to make.
struct Sample {
  Bytes input;
  Bytes expected;

  static Sample make(DataType type, ReduceOp op, std::size_t count, const Communicator& comm, std::uint64_t seed);

  /// Of one rank, and so the same values twice.
  static Sample alone(DataType type, std::size_t count, std::uint64_t seed);
};

}  // namespace peerheap::support
