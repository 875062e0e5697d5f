// The table of operations.
#pragma once

#include "base/names.hpp"
#include "peerheap/device/detail/state.hpp"

namespace peerheap {

using device::detail::Operation;

/// Errors number each kind in its own way.
enum class OperationKind : std::uint8_t { one_sided, message, collective };

struct OperationInfo {
  Operation value;
  const char* name;
  OperationKind kind;
};

template <>
inline constexpr auto table_of<Operation> = std::to_array<OperationInfo>({
    {Operation::none, "", OperationKind::one_sided},
    {Operation::put, "put", OperationKind::one_sided},
    {Operation::get, "get", OperationKind::one_sided},
    {Operation::signal, "signal", OperationKind::one_sided},
    {Operation::wait_signal, "wait_signal", OperationKind::one_sided},
    {Operation::kernel_barrier, "device::barrier", OperationKind::one_sided},
    {Operation::wait_value, "wait_value", OperationKind::one_sided},
    {Operation::signal_pad, "signal pad", OperationKind::one_sided},
    {Operation::send, "send", OperationKind::message},
    {Operation::recv, "recv", OperationKind::message},
    {Operation::barrier, "barrier", OperationKind::collective},
    {Operation::all_reduce, "all_reduce", OperationKind::collective},
    {Operation::reduce, "reduce", OperationKind::collective},
    {Operation::all_reduce_rms_norm, "all_reduce_rms_norm", OperationKind::collective},
    {Operation::all_gather, "all_gather", OperationKind::collective},
    {Operation::reduce_scatter, "reduce_scatter", OperationKind::collective},
    {Operation::broadcast, "broadcast", OperationKind::collective},
    {Operation::all_to_all, "all_to_all", OperationKind::collective},
    {Operation::all_to_all_with_splits, "all_to_all", OperationKind::collective},
    {Operation::halo_exchange, "halo.exchange", OperationKind::collective},
    {Operation::halo_reverse, "halo.reverse", OperationKind::collective},
    {Operation::all_gather_with_progress, "all_gather_with_progress", OperationKind::collective},
    {Operation::all_gather_matmul, "all_gather_matmul", OperationKind::collective},
    {Operation::matmul_reduce_scatter, "matmul_reduce_scatter", OperationKind::collective},
    {Operation::experts_dispatch, "experts.dispatch", OperationKind::collective},
    {Operation::experts_combine, "experts.combine", OperationKind::collective},
});

/// A word from a peer may hold any value, which then counts as `none`.
constexpr const OperationInfo& info_of(Operation operation) {
  const OperationInfo* row = row_of(operation);
  return row != nullptr ? *row : table_of<Operation>.front();
}

constexpr const char* to_string(Operation operation) { return info_of(operation).name; }
constexpr bool is_message(Operation operation) { return info_of(operation).kind == OperationKind::message; }
constexpr bool is_collective(Operation operation) { return info_of(operation).kind == OperationKind::collective; }

}  // namespace peerheap
