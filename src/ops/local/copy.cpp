#include <cstring>

#include "kernel/kernels.hpp"
#include "ops/common/invocation.hpp"
#include "ops/local/kernels.hpp"
#include "peerheap/local.hpp"

namespace peerheap {

void copy(Communicator& comm, ConstArrayRef input, ArrayRef output, StreamRef stream, const CopyOptions& options) {
  const ops::Invocation call("copy", comm, stream);
  const DataType type = as_numbers(input).type();
  call.check_same_shape("input", as_numbers(input), "output", as_numbers(output));
  const ops::Checked from = call.check_array("input", input);
  const ops::Checked to = call.check_array("output", output);
  call.check_no_partial_overlap(from.data, to.data, from.bytes);
  const auto launch = [&](kernel::KernelId kernel, const auto& args) {
    if (from.bytes == 0) return;
    call.launch({kernel, &args, sizeof(args), exec::Ordering::collective, call.context().copy_blocks(from.bytes),
                 kernel::block_threads});
  };

  if (options.factor == nullptr) {
    if (from.data == to.data) return;
    return launch(kernel::CommonKernels::id<kernel::CopySlabs>(),
                  kernel::CopySlabs::Args{to.data, from.data, 0, 0, {1, from.bytes}});
  }
  if (type == DataType::byte || real_type(type) != type) call.refuse("a factor cannot multiply ", to_string(type));
  kernel::ScaledCopy::Args args{to.data, from.data, from.bytes, nullptr, 0, static_cast<std::uint32_t>(size_of(type)),
                                type};
  if (options.factor_in_stream) {
    args.factor = call.check_array("factor", {options.factor, 1, type}).data;
  } else {
    std::memcpy(&args.given_factor, options.factor, size_of(type));
  }
  launch(kernel::LocalKernels::id<kernel::ScaledCopy>(), args);
}

}  // namespace peerheap
