#include "peerheap/one_sided.hpp"

#include <algorithm>

#include "base/profiler_range.hpp"
#include "base/sizes.hpp"
#include "kernel/kernels.hpp"
#include "ops/common/hierarchical.hpp"
#include "ops/common/invocation.hpp"
#include "ops/one_sided/kernels.hpp"
#include "runtime/call.hpp"

namespace peerheap {
namespace {

using kernel::OneSidedKernels;
using kernel::Transfer;
using ops::Invocation;

void check_channel(const Invocation& call, int channel) {
  if (channel < 0 || channel >= channel_limit) {
    call.refuse("channel ", channel, " is out of range; channels run from 0 to ", channel_limit - 1);
  }
}

struct Sides {
  std::byte* remote;
  std::byte* local;
  std::size_t bytes;
};

/// The remote side is the copy of the symmetric argument that the rank in `local_rank` has.
Sides check_sides(const Invocation& call, const char* name, ConstArrayRef symmetric, const char* local_name,
                  ConstArrayRef local, int local_rank) {
  const ops::Checked checked = call.check_array(name, symmetric);
  std::byte* here = call.check_array(local_name, local).data;
  call.check_same_shape(name, symmetric, local_name, local);
  if (checked.bytes == 0) return {};
  if (checked.identity == 0)
    call.refuse(name, " must lie in this rank's copy of a symmetric buffer that this communicator allocated");
  std::byte* remote =
      checked.data + ((local_rank - call.context().rank()) * static_cast<std::ptrdiff_t>(checked.stride));
  call.check_no_partial_overlap(remote, here, checked.bytes);
  return {remote, here, checked.bytes};
}

void launch_transfer(const Invocation& call, Transfer::Args args) {
  args.comm = call.context().workspace().comm;
  const auto blocks = static_cast<std::size_t>(call.context().copy_blocks(args.bytes));
  const auto launch = [&](const Transfer::Args& these, std::size_t on_blocks) {
    const std::size_t threads = std::clamp<std::size_t>(round_up(these.bytes / 16, kernel::warp_size),
                                                        kernel::warp_size, kernel::block_threads);
    call.launch({OneSidedKernels::id<Transfer>(), &these, sizeof(these), exec::Ordering::stream,
                 static_cast<int>(on_blocks), static_cast<int>(threads)});
  };
  args.share = round_up(divide_up(args.bytes, blocks), 128);
  if (blocks > 1 && args.signals) {
    // The end of the first kernel is what tells the second that every block has written.
    Transfer::Args data = args;
    data.signals = false;
    launch(data, blocks);
    args.bytes = 0;
    launch(args, 1);
  } else {
    launch(args, blocks);
  }
}

void put_and_maybe_signal(const char* name, Communicator& comm, ArrayRef dst, ConstArrayRef src, int peer,
                          std::optional<int> channel, StreamRef stream) {
  const ops::ProfilerRange range(name);
  const Invocation call(name, comm, stream);
  const int local_rank = call.local_rank_of(peer);
  check_channel(call, channel.value_or(0));
  const auto [remote, local, bytes] = check_sides(call, "dst", dst, "src", src, local_rank);
  launch_transfer(call, {.destination = remote,
                         .source = local,
                         .bytes = bytes,
                         .signals = channel.has_value(),
                         .peer = local_rank,
                         .channel = channel.value_or(0)});
}

}  // namespace

void put(Communicator& comm, ArrayRef dst, ConstArrayRef src, int peer, StreamRef stream) {
  put_and_maybe_signal("put", comm, dst, src, peer, std::nullopt, stream);
}

void put_signal(Communicator& comm, ArrayRef dst, ConstArrayRef src, int peer, int channel, StreamRef stream) {
  put_and_maybe_signal("put_signal", comm, dst, src, peer, channel, stream);
}

void signal(Communicator& comm, int peer, int channel, StreamRef stream) {
  const ArrayRef nothing(nullptr, 0, DataType::byte);
  put_and_maybe_signal("signal", comm, nothing, nothing, peer, channel, stream);
}

void get(Communicator& comm, ArrayRef dst, ConstArrayRef src, int peer, StreamRef stream) {
  const ops::ProfilerRange range("get");
  const Invocation call("get", comm, stream);
  const int local_rank = call.local_rank_of(peer);
  const auto [remote, local, bytes] = check_sides(call, "src", src, "dst", dst, local_rank);
  launch_transfer(call,
                  {.destination = local, .source = remote, .bytes = bytes, .nan_on_failure = is_floating(dst.type())});
}

void wait_signal(Communicator& comm, int peer, int channel, StreamRef stream) {
  const ops::ProfilerRange range("wait_signal");
  const Invocation call("wait_signal", comm, stream);
  const int local_rank = call.local_rank_of(peer);
  check_channel(call, channel);
  const kernel::WaitSignal::Args args{call.context().workspace().comm, local_rank, channel};
  call.launch({OneSidedKernels::id<kernel::WaitSignal>(), &args, sizeof(args), exec::Ordering::stream});
}

void barrier(Communicator& comm, StreamRef stream) {
  ops::CollectiveCall call(Operation::barrier, comm, stream);
  if (call.spans_machines()) return (void)ops::internode::Hierarchical(call, 0).finish({nullptr, 0});
  const kernel::Barrier::Args args{call.context().workspace(), runtime::Call{Operation::barrier}.pack(), nullptr, 0};
  const std::size_t threads =
      round_up(static_cast<std::size_t>(comm.size()) * kernel::PackedCall::words, kernel::warp_size);
  call.launch({kernel::CommonKernels::id<kernel::Barrier>(), &args, sizeof(args), exec::Ordering::collective, 1,
               static_cast<int>(threads)});
}

}  // namespace peerheap
