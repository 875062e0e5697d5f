#include "runtime/call.hpp"

#include "base/data_types.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "kernel/layout_code.hpp"
#include "kernel/message_call.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::runtime {
namespace {

static_assert(byte_limit == std::size_t{1} << Call::offset_bits);

std::string describe_array(std::uint64_t identity) {
  if (identity == 0) return "ordinary memory";
  return text("symmetric buffer ", identity >> Call::offset_bits, " at byte ", identity % byte_limit);
}

std::string describe_layout(std::uint64_t code, std::uint64_t count) {
  using kernel::LayoutKind;
  const std::uint64_t value = code % (1U << kernel::layout_value_bits);
  const auto shape = [&](std::uint64_t rows, const auto&... lengths) {
    return text(" in shape (", text(lengths, ", ")..., count / std::max<std::uint64_t>(rows, 1), ')');
  };
  switch (static_cast<LayoutKind>(code >> kernel::layout_value_bits)) {
    case LayoutKind::two_axes: return shape(value, value);
    case LayoutKind::three_axes: return shape((value >> 10) * (value % 1024), value >> 10, value % 1024);
    case LayoutKind::other_shape: return text(" in the shape with the fingerprint ", value);
    case LayoutKind::permuted: return text(" with permuted strides (layout ", value, ')');
    case LayoutKind::schedule:
      return text(" to open a pipeline's step of ", value >> 7, " microbatches in ", (value >> 1) % 64, " chunk(s), ",
                  value % 2 != 0 ? "forward only," : "forward and backward,");
    default: return "";
  }
}

}  // namespace

void check_peer(const char* operation, int peer, int ranks) {
  if (peer < 0 || peer >= ranks)
    throw InvalidArgument(text(operation, ": peer ", peer, " is out of range for ", ranks, " ranks"), -1, operation);
}

std::string name_step(Operation operation, std::uint64_t sequence) {
  if (is_collective(operation)) return text("collective ", sequence);
  return text(is_message(operation) ? "message " : "number ", sequence);
}

const char* pad_action_name(std::size_t action) {
  return std::array{"put_signal", "wait_signal", "barrier"}.at(action);
}

bool Call::is_from_any() const { return operation == Operation::recv && (input & kernel::p2p::any_peer_flag) != 0; }

std::string Call::describe(int peer) const {
  const ElementType& dtype = element_types.at(element);
  const char* dtype_name = element == 0 ? "bytes" : dtype.name;
  switch (operation) {
    case Operation::send:
    case Operation::recv: {
      return text(to_string(operation), (input & kernel::p2p::up_to_flag) != 0 ? "(up to " : "(", count / dtype.bytes,
                  ' ', dtype_name, describe_layout(layout, count / dtype.bytes),
                  operation == Operation::send ? " to " : " from ", is_from_any() ? "any rank" : text("rank ", peer),
                  ", tag ", output, ')');
    }
    case Operation::wait_signal:
    case Operation::kernel_barrier: return text(to_string(operation), "(channel ", channel, ')');
    case Operation::signal_pad: return text("the signal pad's ", pad_action_name(input), "(channel ", channel, ')');
    case Operation::halo_exchange:
    case Operation::halo_reverse: return text(to_string(operation), "(plan ", input, ')');
    case Operation::experts_dispatch:
    case Operation::experts_combine:
      return text(to_string(operation), "(plan ", output, channel != 0 ? ", with weights)" : ")");
    case Operation::wait_value: return text("wait_value(until ", channel != 0 ? "equal to " : "at least ", input, ')');
    default: break;
  }
  if (!is_collective(operation) || operation == Operation::barrier) return text(to_string(operation), "()");

  const std::uint64_t length = dtype.type == DataType::byte ? count / dtype.bytes : count;
  const std::string values = text(length, ' ', dtype_name);
  const std::string strides = describe_layout(layout, length);
  const std::string reduced = text(to_string(op), " of ", values);
  const std::string from = text(" from ", describe_array(input));
  const std::string to = text(" to ", describe_array(input));
  const std::string shape = output == 0 ? "" : text(", with the fingerprint ", output % 1'000'000'000, " of its sizes");
  const auto whole = [&](const auto&... parts) {
    const std::string how =
        blocks == 0 ? "" : text(", ", to_string(algorithm), " on ", blocks, blocks == 1 ? " block" : " blocks");
    return text(to_string(operation), '(', parts..., how, ')');
  };
  switch (operation) {
    case Operation::all_reduce: return whole(reduced, strides, from, " to ", describe_array(output));
    case Operation::all_reduce_rms_norm:
      return whole(values, " in rows of ", layout, from, " to ", describe_array(output));
    case Operation::reduce: return whole(reduced, strides, " to root ", channel);
    case Operation::broadcast: return whole(values, strides, " in ", describe_array(input), " from root ", channel);
    case Operation::all_to_all_with_splits: return whole("splits of rows of ", values, strides, to);
    case Operation::all_gather_with_progress: return whole(values, strides, from, " in chunks of ", output);
    case Operation::reduce_scatter:
    case Operation::matmul_reduce_scatter: return whole(reduced, strides, from, shape);
    default: return whole(values, strides, to, shape);
  }
}

}  // namespace peerheap::runtime
