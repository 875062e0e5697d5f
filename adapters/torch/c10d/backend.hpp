// The c10d::Backend behind `init_process_group("peerheap")`. One serves both the CPU and the GPU of a group.
#pragma once

#include <unistd.h>

#include <map>

#include "runner.hpp"

namespace peerheap_torch {

/// The part of a group that sets it up and closes it, which is in Python: see _distributed/backend.py.
class Members {
 public:
  virtual ~Members() = default;

  /// Collective the first time.
  virtual std::shared_ptr<Runner> join(c10::Device device) = 0;

  /// Collective among the new members. Without a store, they meet under `name` in this group's.
  virtual c10::intrusive_ptr<c10d::Backend> subgroup(const c10::intrusive_ptr<c10d::Store>& store,
                                                     const std::string& name, int rank, int size, Timeout timeout) = 0;

  enum class Leaving : std::uint8_t { in_order, whatever_failed, at_once };
  virtual void close(Leaving how) = 0;
};

class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using TensorLists = std::vector<Tensors>;

  struct Options final : c10d::Backend::Options {
    explicit Options(Timeout limit) : c10d::Backend::Options("peerheap", limit) {}

    // NOLINTNEXTLINE(modernize-use-override): PyTorch 2.11 lacks it
    [[nodiscard]] c10::intrusive_ptr<c10d::Backend::Options> clone() const {
      return c10::make_intrusive<Options>(*this);
    }
  };

  Backend(std::unique_ptr<Members> members, int rank, int size, Timeout timeout);

  // Its life, in backend.cpp.

  // NOLINTNEXTLINE(readability-const-return-type)
  [[nodiscard]] const std::string getBackendName() const override { return "peerheap"; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override;
  [[nodiscard]] bool supportsSplitting() const override { return true; }
  [[nodiscard]] bool supportsCoalescing() const override { return true; }
  [[nodiscard]] bool supportsShrinking() const override { return true; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }

  [[nodiscard]] Members& members() const { return *members_; }

  /// Sets the group up for that device, if it is not yet.
  std::shared_ptr<Runner> runner_on(const char* operation, c10::Device device);

  void eagerConnectSingleDevice(at::Device device) override { runner_on("init", device); }
  void setTimeout(Timeout timeout) override;
  c10d::ErrorType getError() override;
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options, const int& rank,
                                          const int& size) override;
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<std::int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<c10d::Backend::Options>& options) override;
  void abort() override;
  void shutdown() override;

  // Its calls, in calls.cpp. PyTorch since 2.13 has other names for some, which lead to these.

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  // NOLINTNEXTLINE(modernize-use-override): PyTorch 2.11 lacks it
  WorkPtr gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& options);
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<std::int64_t>& output_splits,
                        std::vector<std::int64_t>& input_splits, const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override;

  // Messages and coalescing, in coalescing.cpp.

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

 private:
  class Coalescing;

  /// The GPU's comes first.
  std::vector<std::shared_ptr<Runner>> runners() const;
  std::shared_ptr<Runner> runner_for(const Call& call);
  void leave(Members::Leaving how);

  WorkPtr run(Call call, Job job);
  WorkPtr add_message(c10d::OpType type, const char* title, const Tensors& tensors, int peer, int tag);

  /// What this thread is collecting, if anything.
  c10::intrusive_ptr<Coalescing> coalescing() const;
  void collect(const c10::intrusive_ptr<Work>& work) const;

  std::unique_ptr<Members> members_;
  pid_t pid_ = ::getpid();
  std::atomic<Timeout> timeout_;
  std::atomic<std::uint64_t> sequence_ = 0;
  std::atomic<bool> left_ = false;
  std::atomic<bool> replaced_ = false;  // by `shrink`

  mutable std::mutex mutex_;
  std::shared_ptr<Runner> on_cpu_;
  std::shared_ptr<Runner> on_gpu_;
  std::map<std::thread::id, c10::intrusive_ptr<c10d::Work>> coalescing_;
  c10::weak_intrusive_ptr<c10d::Backend> last_child_{c10::intrusive_ptr<c10d::Backend>()};
};

/// The one tensor, or list, of a call whose interface has room for several devices'.
template <class T>
const T& only(const char* operation, const std::vector<T>& given) {
  if (given.size() != 1) refuse(operation, "it takes one device's tensors, and was given ", given.size());
  return given.front();
}

}  // namespace peerheap_torch
