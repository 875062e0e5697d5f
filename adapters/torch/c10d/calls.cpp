// The back end's collectives: their checks, on the caller's thread, and the job that each gives its runner.
#include <numeric>

#include "backend.hpp"
#include "collectives.hpp"

namespace peerheap_torch {
namespace {

using c10d::OpType;

int checked_root(const char* operation, std::int64_t root, int size) {
  if (root < 0 || root >= size) refuse(operation, "the root ", root, " is out of range for ", size, " ranks");
  return static_cast<int>(root);
}

/// A list with a tensor for each rank.
void check_parts(const char* operation, const Backend& group, const Tensors& parts, const Tensor& own) {
  if (std::ssize(parts) != group.getSize())
    refuse(operation, "the list has ", parts.size(), " tensors, and must have one for each of ", group.getSize(),
           " ranks");
  const auto has_its_type = [&](const Tensor& part) { return part.scalar_type() == own.scalar_type(); };
  if (!std::ranges::all_of(parts, has_its_type) || parts.begin()[group.getRank()].numel() != own.numel())
    refuse(operation, "the list must be of ", own.scalar_type(), ", with ", own.numel(),
           " elements in this rank's place");
}

/// A tensor with a shard for each rank. As with NCCL, only the counts matter, and not the shapes.
void check_whole(const char* operation, const char* name, const Tensor& whole, const Tensor& shard, int size) {
  if (whole.scalar_type() != shard.scalar_type())
    refuse(operation, "the tensors are of ", whole.scalar_type(), " and ", shard.scalar_type(),
           ", and must have one type");
  if (whole.numel() != size * shard.numel())
    refuse(operation, "the ", name, " has ", whole.numel(), " elements, and must have ", size * shard.numel());
}

void check_pairs(const char* operation, const Tensors& outputs, const Tensors& inputs) {
  if (inputs.empty() || outputs.size() != inputs.size())
    refuse(operation, "it has ", inputs.size(), " inputs and ", outputs.size(), " outputs");
}

void check_splits(const char* name, const Tensor& x, const std::vector<std::int64_t>& splits, int size) {
  const std::int64_t rows = x.dim() != 0 ? x.size(0) : 1;
  const auto fits = [&](std::int64_t part) { return part >= 0 && part <= rows; };
  const bool right = splits.empty() ? rows % size == 0
                                    : std::ssize(splits) == size && std::ranges::all_of(splits, fits) &&
                                          std::reduce(splits.begin(), splits.end()) == rows;
  if (right) return;
  refuse("all_to_all_single", "the ", name, "'s ", rows, " rows do not split ",
         splits.empty() ? "evenly" : c10::str("as ", c10::IntArrayRef(splits)), " among ", size, " ranks");
}

std::vector<Reduction> reductions_of(const char* operation, const c10d::ReduceOp& op, const Tensors& tensors) {
  std::vector<Reduction> all;
  for (const Tensor& x : tensors) all.emplace_back(operation, op, x.scalar_type());
  return all;
}

}  // namespace

Backend::WorkPtr Backend::run(Call call, Job job) {
  const auto runner = runner_for(call);
  call.sequence = ++sequence_;
  auto work = runner->run(call, std::move(job));
  collect(work);
  return work;
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Tensor& x = only("all_reduce", tensors);
  if (x.is_sparse()) return allreduce_sparse(tensors, options);
  const Reduction how("all_reduce", options.reduceOp, x.scalar_type());
  return run({OpType::ALLREDUCE, "peerheap:all_reduce", {}, tensors, options.asyncOp},
             [=](Transport& transport) { all_reduce(transport, x, how); });
}

Backend::WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Tensor& x = only("all_reduce", tensors);
  if (options.reduceOp.op_ != c10d::ReduceOp::SUM) refuse("all_reduce", "sparse tensors have only sums");
  return run({OpType::_ALLREDUCE_SPARSE, "peerheap:sparse_all_reduce", {}, tensors, options.asyncOp},
             [=](Transport& transport) { all_reduce_sparse(transport, x); });
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  check_pairs("all_reduce", tensors, tensors);
  const auto how = reductions_of("all_reduce", options.reduceOp, tensors);
  return run({OpType::ALLREDUCE_COALESCED, "peerheap:all_reduce", {}, tensors, options.asyncOp},
             [=](Transport& transport) { all_reduce(transport, tensors, how); });
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const Tensor& x = only("reduce", tensors);
  const int root = checked_root("reduce", options.rootRank, size_);
  const Reduction how("reduce", options.reduceOp, x.scalar_type());
  return run({OpType::REDUCE, "peerheap:reduce", {}, tensors, options.asyncOp},
             [=](Transport& transport) { peerheap_torch::reduce(transport, x, how, root); });
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const Tensor& x = only("broadcast", tensors);
  const int root = checked_root("broadcast", options.rootRank, size_);
  return run({OpType::BROADCAST, "peerheap:broadcast", {}, tensors, options.asyncOp},
             [=](Transport& transport) { peerheap_torch::broadcast(transport, x, root); });
}

Backend::WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const Tensor& x = only("all_gather", inputs);
  const Tensors& outs = only("all_gather", outputs);
  check_parts("all_gather", *this, outs, x);
  return run({OpType::ALLGATHER, "peerheap:all_gather", inputs, outs, options.asyncOp},
             [=](Transport& transport) { all_gather(transport, outs, x); });
}

// Here each list is one rank's.
Backend::WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  check_pairs("all_gather_coalesced", inputs, inputs);
  TensorLists outs(inputs.size());
  Tensors every;
  for (const Tensors& of_rank : outputs) {
    check_pairs("all_gather_coalesced", of_rank, inputs);
    for (std::size_t index = 0; index < inputs.size(); ++index) outs[index].push_back(of_rank[index]);
    every.insert(every.end(), of_rank.begin(), of_rank.end());
  }
  for (std::size_t index = 0; index < inputs.size(); ++index)
    check_parts("all_gather_coalesced", *this, outs[index], inputs[index]);
  return run({OpType::ALLGATHER_COALESCED, "peerheap:all_gather", inputs, every, options.asyncOp},
             [=](Transport& transport) {
               for (std::size_t index = 0; index < inputs.size(); ++index)
                 all_gather(transport, outs[index], inputs[index]);
             });
}

Backend::WorkPtr Backend::_allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) {
  check_whole("all_gather", "output", output, input, size_);
  return run({OpType::_ALLGATHER_BASE, "peerheap:all_gather", {input}, {output}, options.asyncOp},
             [=](Transport& transport) { all_gather(transport, output, input); });
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  check_pairs("all_gather", outputs, inputs);
  for (std::size_t index = 0; index < inputs.size(); ++index)
    check_whole("all_gather", "output", outputs[index], inputs[index], size_);
  return run({OpType::COALESCED, "peerheap:all_gather", inputs, outputs, options.asyncOp}, [=](Transport& transport) {
    for (std::size_t index = 0; index < inputs.size(); ++index) all_gather(transport, outputs[index], inputs[index]);
  });
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  const Tensor& out = only("reduce_scatter", outputs);
  const Tensors& parts = only("reduce_scatter", inputs);
  check_parts("reduce_scatter", *this, parts, out);
  const Reduction how("reduce_scatter", options.reduceOp, out.scalar_type());
  return run({OpType::REDUCE_SCATTER, "peerheap:reduce_scatter", parts, outputs, options.asyncOp},
             [=](Transport& transport) { peerheap_torch::reduce_scatter(transport, out, parts, how); });
}

Backend::WorkPtr Backend::_reduce_scatter_base(Tensor& output, Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  check_whole("reduce_scatter", "input", input, output, size_);
  const Reduction how("reduce_scatter", options.reduceOp, input.scalar_type());
  return run({OpType::_REDUCE_SCATTER_BASE, "peerheap:reduce_scatter", {input}, {output}, options.asyncOp},
             [=](Transport& transport) { peerheap_torch::reduce_scatter(transport, output, input, how); });
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::ReduceScatterOptions& options) {
  check_pairs("reduce_scatter", outputs, inputs);
  for (std::size_t index = 0; index < inputs.size(); ++index)
    check_whole("reduce_scatter", "input", inputs[index], outputs[index], size_);
  const auto how = reductions_of("reduce_scatter", options.reduceOp, inputs);
  return run({OpType::COALESCED, "peerheap:reduce_scatter", inputs, outputs, options.asyncOp},
             [=](Transport& transport) {
               for (std::size_t index = 0; index < inputs.size(); ++index)
                 peerheap_torch::reduce_scatter(transport, outputs[index], inputs[index], how[index]);
             });
}

Backend::WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const Tensor& x = only("gather", inputs);
  const int root = checked_root("gather", options.rootRank, size_);
  const Tensors outs = root == rank_ ? only("gather", outputs) : Tensors();
  if (root == rank_) check_parts("gather", *this, outs, x);
  return run({OpType::GATHER, "peerheap:gather", inputs, outs, options.asyncOp},
             [=](Transport& transport) { peerheap_torch::gather(transport, outs, x, root); });
}

Backend::WorkPtr Backend::gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& options) {
  const int root = checked_root("gather_single", options.rootRank, size_);
  if (root == rank_) check_whole("gather_single", "output", output, input, size_);
  return run({OpType::GATHER, "peerheap:gather", {input}, root == rank_ ? Tensors{output} : Tensors(), options.asyncOp},
             [=](Transport& transport) { peerheap_torch::gather(transport, output, input, root); });
}

Backend::WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  const Tensor& out = only("scatter", outputs);
  const int root = checked_root("scatter", options.rootRank, size_);
  const Tensors parts = root == rank_ ? only("scatter", inputs) : Tensors();
  if (root == rank_) check_parts("scatter", *this, parts, out);
  return run({OpType::SCATTER, "peerheap:scatter", parts, outputs, options.asyncOp},
             [=](Transport& transport) { peerheap_torch::scatter(transport, out, parts, root); });
}

Backend::WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  if (std::ssize(inputs) != size_)
    refuse("all_to_all", "it has ", inputs.size(), " inputs, and must have one for each of ", size_, " ranks");
  check_parts("all_to_all", *this, outputs, inputs.begin()[rank_]);
  return run({OpType::ALLTOALL, "peerheap:all_to_all", inputs, outputs, options.asyncOp},
             [=](Transport& transport) { all_to_all(transport, outputs, inputs); });
}

Backend::WorkPtr Backend::alltoall_base(Tensor& output, Tensor& input, std::vector<std::int64_t>& output_splits,
                                        std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& options) {
  constexpr const char* operation = "all_to_all_single";
  check_splits("output", output, output_splits, size_);
  check_splits("input", input, input_splits, size_);
  const auto own_count = [this](const Tensor& x, const std::vector<std::int64_t>& splits) {
    if (splits.empty() || x.numel() == 0) return x.numel() / size_;
    return x.numel() / (x.dim() != 0 ? x.size(0) : 1) * splits.begin()[rank_];
  };
  if (output.scalar_type() != input.scalar_type() ||
      own_count(output, output_splits) != own_count(input, input_splits)) {
    refuse(operation, "this rank sends itself ", own_count(input, input_splits), " elements of ", input.scalar_type(),
           ", and expects ", own_count(output, output_splits), " of ", output.scalar_type());
  }
  return run({OpType::ALLTOALL_BASE, "peerheap:all_to_all", {input}, {output}, options.asyncOp},
             [=](Transport& transport) { all_to_all(transport, output, input, output_splits, input_splits); });
}

// It follows the group's earlier calls on both kinds of device. The ranks meet on only one of them, since a rank that
// has heard of one's failure would leave the others waiting on the other.
Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  auto all = runners();
  if (all.empty() || left_) {
    const auto index = static_cast<c10::DeviceIndex>(options.device_ids.empty() ? -1 : options.device_ids.front());
    all = {runner_on("barrier", getBoundDeviceId().value_or(c10::Device(c10::kCUDA, index)))};
  }
  const Call call{OpType::BARRIER, "peerheap:barrier", {}, {}, options.asyncOp, ++sequence_};
  CoalescedWork::Parts parts;
  if (all.size() > 1) parts.push_back(all.back()->run(call, [](Transport& transport) { transport.check(); }));
  parts.insert(parts.begin(), all.front()->run(call, [](Transport& transport) { transport.barrier(); }));
  if (parts.size() == 1) return parts.front();
  return c10::make_intrusive<CoalescedWork>(all.front()->transport, call, std::move(parts));
}

// Every barrier names the rank that is late, so this only lends it another deadline.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait for all*/) {
  const Timeout usual = timeout_;
  if (options.timeout != c10d::kUnsetTimeout) setTimeout(std::max(options.timeout, Timeout(1)));
  try {
    barrier(options)->wait();
  } catch (const std::exception&) {
    if (!left_) setTimeout(usual);
    throw;
  }
  setTimeout(usual);
}

}  // namespace peerheap_torch
