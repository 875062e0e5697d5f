// Each enum that users choose from has a table, which gives its names and tells a valid value from any other.
#pragma once

#include <array>
#include <vector>

#include "peerheap/all_reduce.hpp"
#include "peerheap/halo.hpp"
#include "peerheap/options.hpp"
#include "peerheap/progress.hpp"

namespace peerheap {

/// Rows that have at least a `value` and a `name`.
template <class Enum>
inline constexpr auto table_of = nullptr;

template <class Enum>
struct Named {
  Enum value;
  const char* name;
};

template <>
inline constexpr auto table_of<Boundary> = std::to_array<Named<Boundary>>(
    {{Boundary::keep, "keep"}, {Boundary::zero, "zero"}, {Boundary::periodic, "periodic"}});

template <>
inline constexpr auto table_of<Memory> = std::to_array<Named<Memory>>({{Memory::automatic, "automatic"},
                                                                       {Memory::cuda, "cuda"},
                                                                       {Memory::pinned, "pinned"},
                                                                       {Memory::host, "host"},
                                                                       {Memory::nccl, "nccl"}});

template <>
inline constexpr auto table_of<ReduceOp> = std::to_array<Named<ReduceOp>>({{ReduceOp::sum, "sum"},
                                                                           {ReduceOp::average, "average"},
                                                                           {ReduceOp::min, "min"},
                                                                           {ReduceOp::max, "max"},
                                                                           {ReduceOp::product, "product"}});

template <>
inline constexpr auto table_of<ReduceOrder> =
    std::to_array<Named<ReduceOrder>>({{ReduceOrder::by_rank, "by_rank"}, {ReduceOrder::any, "any"}});

template <>
inline constexpr auto table_of<Until> =
    std::to_array<Named<Until>>({{Until::at_least, "at_least"}, {Until::equal, "equal"}});

template <class Enum>
constexpr const auto* row_of(Enum value) {
  const auto* found = static_cast<decltype(table_of<Enum>.data())>(nullptr);
  for (const auto& row : table_of<Enum>) found = row.value == value ? &row : found;
  return found;
}

template <class Enum>
constexpr bool is_known(Enum value) {
  return row_of(value) != nullptr;
}

template <class Enum>
std::vector<Enum> values_of() {
  std::vector<Enum> values;
  values.reserve(table_of<Enum>.size());
  for (const auto& row : table_of<Enum>) values.push_back(row.value);
  return values;
}

}  // namespace peerheap
