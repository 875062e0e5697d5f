#include "ops/one_sided/signal_pad.hpp"

#include "base/profiler_range.hpp"
#include "ops/common/invocation.hpp"
#include "ops/one_sided/kernels.hpp"
#include "runtime/call.hpp"

namespace peerheap::ops {

void signal_pad(Communicator& comm, kernel::PadAction action, std::span<std::uint32_t> pad, int peer, int channel,
                os::Duration timeout, StreamRef stream) {
  const char* name = runtime::pad_action_name(static_cast<std::size_t>(action));
  const ProfilerRange range(name);
  const Invocation call(name, comm, stream);
  runtime::check_peer(name, peer, comm.size());
  const auto ranks = static_cast<std::size_t>(comm.size());
  const std::size_t channels = std::min<std::size_t>(pad.size() / ranks, UINT16_MAX);
  if (channel < 0 || static_cast<std::size_t>(channel) >= channels)
    call.refuse("channel ", channel, " is out of range; the signal pad has ", channels, " for ", ranks, " ranks");
  const Checked words = call.check_array("the signal pad", pad);
  if (words.identity == 0) call.refuse("the signal pad is not symmetric");

  kernel::Handle handle = call.context().workspace().comm;
  if (timeout.count() != 0) {
    handle.timeouts = 0;
    handle.extra_wait_ns =
        static_cast<std::uint64_t>(std::chrono::nanoseconds(runtime::resolve_timeout(timeout)).count());
  }
  const Call description{.operation = Operation::signal_pad,
                         .channel = static_cast<std::uint16_t>(channel),
                         .input = static_cast<std::uint64_t>(action),
                         .output = handle.extra_wait_ns};
  const kernel::SignalPad::Args args{
      handle,
      description.pack(),
      reinterpret_cast<std::uint32_t*>(words.data) + (static_cast<std::size_t>(channel) * ranks),
      static_cast<std::ptrdiff_t>(words.stride / sizeof(std::uint32_t)),
      action,
      peer};
  call.launch({kernel::OneSidedKernels::id<kernel::SignalPad>(), &args, sizeof(args), exec::Ordering::stream});
}

}  // namespace peerheap::ops
