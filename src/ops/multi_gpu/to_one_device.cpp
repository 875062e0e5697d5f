#include "peerheap/to_one_device.hpp"

#include <algorithm>

#include "base/data_types.hpp"
#include "base/profiler_range.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/cuda/gpu.hpp"
#include "exec/host/copy.hpp"
#include "peer/launches.hpp"
#include "peer/machine.hpp"
#include "peerheap/errors.hpp"

namespace peerheap {
namespace {

template <class Matrix>
std::string shape_text(const Matrix& matrix) {
  return text('[', matrix.rows, ", ", matrix.columns, "] of ", to_string(matrix.type));
}

/// One call's checks. A call with no GPU in it does not start CUDA.
class ToOneDeviceCall {
 public:
  ToOneDeviceCall(const char* name, std::span<const ConstMatrixRef> inputs, std::span<const MatrixRef> outputs,
                  DeviceStreams streams)
      : range_(name), call_{name, outputs.empty() ? cpu_device : outputs.front().device, streams} {
    if (inputs.empty()) refuse("the list of inputs is empty");
    if (std::ranges::any_of(streams, &detail::queue_of)) refuse("it takes no CpuStream");
    exec::notice_driver();
    std::vector<Span> spans;
    spans.reserve(inputs.size() + outputs.size());
    for (const ConstMatrixRef& input : inputs) spans.push_back(check("input ", spans.size(), input));
    for (const MatrixRef& output : outputs) {
      const std::size_t index = spans.size() - inputs.size();
      if (output.device != call_.target) refuse("output ", index, " is not on the device of output 0");
      spans.push_back(check("output ", index, output));
      spans.back().written = true;
    }
    check_apart(spans);
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    throw InvalidArgument(text(call_.operation, ": ", parts...), -1, call_.operation);
  }

  void add(const ConstMatrixRef& input, std::byte* destination, std::size_t destination_pitch) {
    const std::size_t size = size_of(input.type);
    if (input.rows == 0 || input.columns == 0) return;
    deliveries_.push_back(
        {{destination, input.data, input.columns * size, input.rows, destination_pitch * size, input.pitch * size},
         input.device});
  }

  void deliver() const {
    if (machine_ != nullptr) return machine_->gatherer.deliver(call_, deliveries_);
    for (const peer::Delivery& delivery : deliveries_) exec::copy_on_cpu(delivery.copy);
  }

  void add_up(peer::Sum sum, const std::vector<int>& sources) const {
    machine_ != nullptr ? machine_->gatherer.add_up(call_, std::move(sum), sources)
                        : peer::launch_sum(sum, &peer::run_on_cpu);
  }

 private:
  struct Span {
    std::uintptr_t begin;
    std::size_t bytes;
    bool written = false;
  };

  template <class Matrix>
  Span check(const char* side, std::size_t index, const Matrix& matrix) {
    if (!is_known(matrix.type)) refuse(side, index, " has no valid data type");
    const std::size_t size = size_of(matrix.type);
    const std::size_t most = byte_limit / size / std::max<std::size_t>(matrix.rows, 1);
    if (matrix.rows > byte_limit || matrix.columns > most || (matrix.rows > 1 && matrix.pitch > most))
      refuse(side, index, " is over the limit of ", byte_limit, " bytes");
    if (matrix.rows > 1 && matrix.pitch < matrix.columns) refuse("the rows of ", side, index, " overlap");
    const std::size_t bytes = peer::extent(matrix.rows, matrix.columns * size, matrix.pitch * size);
    if (bytes != 0 && matrix.data == nullptr) refuse(side, index, " is a null pointer");
    if (matrix.device == cpu_device) {
      if (bytes != 0 && exec::is_gpu_memory(matrix.data))
        refuse(side, index, " is said to be on the CPU, and is GPU memory");
    } else {
      if (machine_ == nullptr) machine_ = &peer::Machine::current();
      machine_->access.check_gpu(call_.operation, matrix.device);
      machine_->access.for_each_mapping(call_.operation, (side + std::to_string(index)).c_str(), matrix.data, bytes,
                                        [&](const peer::Mapping& mapping) {
                                          if (mapping.kind != peer::Mapping::Kind::everywhere &&
                                              mapping.gpu != cpu_device && mapping.gpu != matrix.device)
                                            refuse(side, index, " is said to be on GPU ", matrix.device,
                                                   ", and is on GPU ", mapping.gpu);
                                        });
    }
    return {reinterpret_cast<std::uintptr_t>(matrix.data), bytes};
  }

  /// By their extents, so arrays whose rows interleave count as overlapping.
  void check_apart(std::vector<Span>& spans) const {
    std::ranges::sort(spans, {}, &Span::begin);
    std::uintptr_t any_end = 0;
    std::uintptr_t written_end = 0;
    for (const auto& [begin, bytes, written] : spans) {
      if (bytes == 0) continue;
      if (begin < (written ? any_end : written_end)) refuse("an output overlaps another array");
      any_end = std::max(any_end, begin + bytes);
      if (written) written_end = begin + bytes;
    }
  }

  ops::ProfilerRange range_;
  peer::Gatherer::Call call_;
  peer::Machine* machine_ = nullptr;
  std::vector<peer::Delivery> deliveries_;
};

void check_like(const ToOneDeviceCall& call, std::size_t index, const ConstMatrixRef& input, const MatrixRef& output) {
  if (input.type != output.type || input.rows != output.rows || input.columns != output.columns)
    call.refuse("input ", index, " is ", shape_text(input), ", and its output is ", shape_text(output));
}

}  // namespace

void all_to_one_device(std::span<const ConstMatrixRef> inputs, std::span<const MatrixRef> outputs,
                       DeviceStreams streams) {
  ToOneDeviceCall call("all_to_one_device", inputs, outputs, streams);
  if (inputs.size() != outputs.size())
    call.refuse("there are ", inputs.size(), " inputs and ", outputs.size(), " outputs");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    check_like(call, i, inputs[i], outputs[i]);
    call.add(inputs[i], static_cast<std::byte*>(outputs[i].data), outputs[i].pitch);
  }
  call.deliver();
}

void merge_pooled_embeddings(std::span<const ConstMatrixRef> inputs, std::size_t uncat_dim_size,
                             const MatrixRef& output, int cat_dim, DeviceStreams streams) {
  ToOneDeviceCall call("merge_pooled_embeddings", inputs, {&output, 1}, streams);
  if (cat_dim != 0 && cat_dim != 1) call.refuse("cat_dim is ", cat_dim, ", and must be 0 or 1");
  const auto lengths = [&](const auto& matrix) {
    return cat_dim == 0 ? std::pair(matrix.rows, matrix.columns) : std::pair(matrix.columns, matrix.rows);
  };
  std::size_t total = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].type != output.type)
      call.refuse("input ", i, " is ", shape_text(inputs[i]), ", and the output is of ", to_string(output.type));
    if (lengths(inputs[i]).second != uncat_dim_size)
      call.refuse("input ", i, " is ", shape_text(inputs[i]), ", and uncat_dim_size is ", uncat_dim_size);
    total += lengths(inputs[i]).first;
  }
  if (lengths(output) != std::pair(total, uncat_dim_size))
    call.refuse("the output is ", shape_text(output), ", and must be ", total, " long on axis ", cat_dim, " and ",
                uncat_dim_size, " on the other");

  const std::size_t step = size_of(output.type) * (cat_dim == 0 ? output.pitch : 1);
  for (std::size_t done = 0; const ConstMatrixRef& input : inputs) {
    if (output.data != nullptr) call.add(input, static_cast<std::byte*>(output.data) + (done * step), output.pitch);
    done += lengths(input).first;
  }
  call.deliver();
}

void sum_reduce_to_one(std::span<const ConstMatrixRef> inputs, const MatrixRef& output, DeviceStreams streams) {
  const ToOneDeviceCall call("sum_reduce_to_one", inputs, {&output, 1}, streams);
  if (!is_basic_type(output.type)) call.refuse("the arrays must be ", basic_type_names());
  const std::size_t size = size_of(output.type);
  peer::Sum sum{
      output.type, static_cast<std::byte*>(output.data), output.pitch * size, output.columns * size, output.rows, {}};
  std::vector<int> sources;
  for (const ConstMatrixRef& input : inputs) {
    check_like(call, sources.size(), input, output);
    sum.addends.emplace_back(static_cast<const std::byte*>(input.data), input.pitch * size);
    sources.push_back(input.device);
  }
  if (output.rows != 0 && output.columns != 0) call.add_up(std::move(sum), sources);
}

}  // namespace peerheap
