// What moves a group's data on one kind of device. All else in the back end is written once, on top of it.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "errors.hpp"
#include "tensors.hpp"
#include "waiting.hpp"

namespace peerheap_torch {

struct Message {
  bool sends;
  Tensor x;
  int peer;  // or PEERHEAP_ANY_SOURCE
  int tag;
};

/// As a peerheap_request. Any threads may use it at once.
class Request {
 public:
  virtual ~Request() = default;
  virtual void wait() = 0;
  virtual bool done() = 0;

  /// Of its first message.
  virtual int source() = 0;
};

/// The calls are those of the C API, on plain tensors whose sizes have been checked. On a GPU they go on the current
/// stream, and on the CPU they return complete.
class Transport : public std::enable_shared_from_this<Transport> {
 public:
  /// The elements of each rank's shard. It is empty if they are equal.
  using Counts = std::span<const std::int64_t>;

  Transport(int own_rank, int ranks, c10::Device where) : rank(own_rank), size(ranks), device(where) {}
  virtual ~Transport() = default;

  virtual void all_reduce(const Tensor& in, const Tensor& out, peerheap_reduce_op op) = 0;
  virtual void reduce(const Tensor& in, const Tensor& out, peerheap_reduce_op op, int root) = 0;
  virtual void reduce_scatter(const Tensor& in, const Tensor& out, peerheap_reduce_op op, Counts counts) = 0;
  virtual void broadcast(const Tensor& x, int root) = 0;
  virtual void all_gather(const Tensor& in, const Tensor& out, Counts counts) = 0;
  virtual void all_to_all(const Tensor& in, const Tensor& out) = 0;
  virtual void barrier() = 0;
  virtual std::unique_ptr<Request> post(std::span<const Message> messages) = 0;

  /// Throw the failure, if there is one. The second first waits for the current stream.
  virtual void check() {}
  virtual void synchronize() {}

  virtual void abort() = 0;

  /// Refuses further calls and waits for other threads' to end, so that the communicator can be closed. After that,
  /// `finish_closing` lets requests be asked again.
  virtual void begin_closing() {}
  virtual void finish_closing() {}

  /// Whether this thread is in a signal handler that has interrupted one of its calls.
  [[nodiscard]] virtual bool is_interrupted() const { return false; }

  [[nodiscard]] Timeout timeout() const { return timeout_; }

  void set_timeout(Timeout timeout) {
    apply_timeout(timeout);
    timeout_ = timeout;
  }

  /// For memory that a failed transfer may still touch.
  void keep_to_the_end(const std::vector<c10::Storage>& memory) {
    const std::scoped_lock lock(mutex_);
    kept_.insert(kept_.end(), memory.begin(), memory.end());
  }

  const int rank;
  const int size;
  const c10::Device device;

  /// No other transport of the process has had it.
  const std::uint64_t id = next_id++;

 private:
  virtual void apply_timeout(Timeout timeout) = 0;

  static inline std::atomic<std::uint64_t> next_id = 1;
  std::atomic<Timeout> timeout_{};
  std::mutex mutex_;
  std::vector<c10::Storage> kept_;
};

/// `owner` keeps `comm` valid. A large all-reduce on the CPU takes `cpu_threads`, which must be equal on all ranks.
std::shared_ptr<Transport> make_peerheap_transport(peerheap_comm* comm, std::shared_ptr<void> owner, int cpu_threads);

/// For CPU tensors in a group that spans machines, since peerheap has no network transport of its own.
std::shared_ptr<Transport> make_gloo_transport(c10::intrusive_ptr<c10d::Backend> gloo);

/// For the process's end: waits for those transports' sends that nobody has waited for.
void finish_gloo_sends();

/// PEERHEAP_BYTE for a type that cannot be reduced as it is.
peerheap_dtype dtype_of(at::ScalarType type);

}  // namespace peerheap_torch
