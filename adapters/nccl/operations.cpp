#include "operations.hpp"

#include <algorithm>

#include "group.hpp"

namespace peerheap_nccl {
namespace {

constexpr int own_tag = program_tag + 1;

}  // namespace

void* Operation::at(const void* array, std::size_t index) const {
  return array != nullptr ? static_cast<char*>(const_cast<void*>(array)) + (index * type.bytes) : nullptr;
}

void Operation::copy(const void* from, void* to, std::size_t elements, const Reduction& reduction) const {
  const bool in_stream = reduction.factor_on_device != nullptr;
  const peerheap_copy_options by{in_stream ? reduction.factor_on_device : &reduction.factor, in_stream};
  check(peerheap_copy(comm.core(), from, to, elements, type.dtype, stream, reduction.multiplies ? &by : nullptr));
}

void Operation::all_reduce(const Reduction& reduction) const {
  if (reduction.multiplies) copy(input, output, count, reduction);
  check(peerheap_all_reduce(comm.core(), reduction.multiplies ? output : input, output, count, type.dtype, reduction.op,
                            stream, &options));
}

void Operation::reduce(const Reduction& reduction, int root) const {
  if (!reduction.multiplies)
    return check(peerheap_reduce(comm.core(), input, output, count, type.dtype, reduction.op, root, stream, &options));
  const std::size_t room = scratch_bytes / type.bytes;
  for (std::size_t done = 0; done <= count; done += room) {  // the last piece is short, so ranks see if counts differ
    const std::size_t piece = std::min(room, count - done);
    copy(at(input, done), comm.scratch.get(), piece, reduction);
    check(peerheap_reduce(comm.core(), comm.scratch.get(), at(output, done), piece, type.dtype, reduction.op, root,
                          stream, &options));
  }
}

void Operation::reduce_scatter(const Reduction& reduction) const {
  if (!reduction.multiplies)
    return check(
        peerheap_reduce_scatter(comm.core(), input, output, count, type.dtype, reduction.op, stream, &options));
  const auto ranks = static_cast<std::size_t>(comm.size());
  const std::size_t room = scratch_bytes / ranks / 256 * 256 / type.bytes;
  for (std::size_t done = 0; done <= count; done += room) {
    const std::size_t piece = std::min(room, count - done);
    if (piece == count) copy(input, comm.scratch.get(), ranks * count, reduction);
    for (std::size_t rank = 0; rank < ranks && piece != count; ++rank)
      copy(at(input, (rank * count) + done), at(comm.scratch.get(), rank * piece), piece, reduction);
    check(peerheap_reduce_scatter(comm.core(), comm.scratch.get(), at(output, done), piece, type.dtype, reduction.op,
                                  stream, &options));
  }
}

void Operation::broadcast(int root) const {
  check(peerheap_broadcast_from(comm.core(), input, output, count, type.dtype, root, stream, &options));
}

void Operation::all_gather() const {
  check(peerheap_all_gather(comm.core(), input, output, count, type.dtype, stream, &options));
}

void Operation::all_to_all() const {
  check(peerheap_all_to_all(comm.core(), input, output, count, type.dtype, stream, &options));
}

// Each of these two opens with an empty collective, so that a rank with another call or root is an error and no hang.
void Operation::gather(int root) const {
  check(peerheap_reduce(comm.core(), nullptr, nullptr, 0, type.dtype, PEERHEAP_SUM, root, stream, &options));
  if (comm.rank() == root) copy(input, at(output, count * static_cast<unsigned>(root)), count);
  swap_with_root(root, PEERHEAP_RECV, output, input);
}

void Operation::scatter(int root) const {
  check(peerheap_broadcast(comm.core(), nullptr, 0, type.dtype, root, stream, &options));
  if (comm.rank() == root) copy(at(input, count * static_cast<unsigned>(root)), output, count);
  swap_with_root(root, PEERHEAP_SEND, input, output);
}

void Operation::swap_with_root(int root, peerheap_direction of_root, const void* whole, const void* part) const {
  std::vector<peerheap_message> messages;
  const auto add = [&](peerheap_direction direction, void* data, int peer) {
    messages.push_back({direction, data, count, type.dtype, peer, own_tag, false, false, nullptr});
  };
  if (comm.rank() != root) add(of_root == PEERHEAP_SEND ? PEERHEAP_RECV : PEERHEAP_SEND, at(part, 0), root);
  for (int peer = 0; peer < comm.size() && comm.rank() == root; ++peer) {
    if (peer != root) add(of_root, at(whole, count * static_cast<unsigned>(peer)), peer);
  }
  exchange(comm, messages, stream);
}

}  // namespace peerheap_nccl
