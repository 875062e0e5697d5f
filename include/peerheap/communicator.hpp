#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "peerheap/buffer.hpp"
#include "peerheap/device/views.hpp"
#include "peerheap/options.hpp"
#include "peerheap/stream.hpp"

namespace peerheap {

class Communicator;

namespace detail {
class Context;
class ThreadHub;
Context& context_of(const Communicator& comm);
}  // namespace detail

/// Where the threads of one process meet to become ranks. It serves one communicator, and need not outlive it.
class ThreadRanks {
 public:
  explicit ThreadRanks(int size);

 private:
  friend class Communicator;
  std::shared_ptr<detail::ThreadHub> hub_;
};

/// Sends `mine` to all ranks, and fills `all` with each rank's bytes in rank order.
using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

/// One rank's share of a group of ranks. docs/machines.md says what changes if they span machines.
///
/// Every rank must make the same collective calls in the same order. Any thread may make them, and one-sided calls may
/// run beside them; only `close`, moving and destruction need the communicator to themselves.
/// Making one, `allocate` and `close` must not run while a thread captures a graph on its GPU: CUDA would cancel that.
/// After a failure every call but `shrink`, `abort`, `set_timeout`, `close` and the getters throws that failure again.
class Communicator {
 public:
  /// Joins the processes that `peerheap launch`, torchrun, mpirun or srun started. Without any of them, it gives a
  /// communicator of one rank. Collective; may be called again.
  static Communicator from_env(const CommunicatorOptions& options = {});

  /// Joins processes through a collective that you already have, which is called once, or twice if they span
  /// machines. Collective.
  static Communicator from_all_gather(int rank, int size, const AllGather& all_gather,
                                      const CommunicatorOptions& options = {});

  /// Joins the processes or threads of this machine that pass the same `name`, which no other job may have. Collective.
  ///
  /// While ranks are missing, those that have come call `give_up` every few milliseconds, and get nothing if it returns
  /// true. The last rank to come never calls it. So if all ranks have called it, some are on another machine.
  static std::optional<Communicator> from_name(const std::string& name, int rank, int size,
                                               const CommunicatorOptions& options = {},
                                               const std::function<bool()>& give_up = {});

  /// Joins threads of this process, one call a rank. Collective.
  static Communicator from_threads(const ThreadRanks& ranks, int rank, const CommunicatorOptions& options = {});

  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Does not wait. Operations that are already queued finish in the background, and then the rank leaves. `exit`
  /// waits for them. A failure that no call has thrown makes the process's exit status 1 where it would be 0.
  ~Communicator();

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] Memory memory() const noexcept { return memory_; }

  /// Machines are numbered in the order of their first ranks. `machine_of` throws InvalidArgument if there is no such
  /// rank.
  [[nodiscard]] int machines() const noexcept { return machines_; }
  [[nodiscard]] int machine_of(int rank) const;

  /// The CUDA device that this rank runs on; nothing on the CPU.
  [[nodiscard]] std::optional<int> gpu() const noexcept { return gpu_; }

  /// Allocates `count` elements on every rank, uninitialised and aligned to 256 bytes. Collective; blocks the host.
  /// Fails on all ranks or none: OutOfMemory, Mismatch and InvalidArgument leave the communicator usable.
  template <class T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= 256);
    return Buffer<T>(allocate_elements(count, sizeof(T)), count);
  }

  /// The handle to pass to a kernel, by value. It is valid until the communicator is closed.
  /// Throws InvalidArgument if the ranks span machines: `split` by `machine_of` first.
  [[nodiscard]] device::CommunicatorView device_view() const;

  /// Waits for everything in `stream`, then throws if the communicator has failed.
  void synchronize(StreamRef stream);

  /// The same for all operations that this communicator has queued on any stream. Graph launches are not among them.
  void synchronize();

  /// Throws the communicator's failure, if one is known by now. It does not wait.
  void check() const;

  /// Changes this rank's deadline, also for operations that are queued or captured. Not collective.
  void set_timeout(std::chrono::milliseconds timeout);

  /// Fails the communicator with PeerLost on all ranks, which ends every wait. It does not wait, and any thread may
  /// call it beside the others' calls. Here the failure counts as thrown, so `close` is quiet.
  void abort();

  /// Gives the ranks that pass the same `color` a communicator of their own, ordered by `key` and then by rank.
  /// A rank that passes no colour gets none. The new one has its own heap and signals. Collective.
  [[nodiscard]] std::optional<Communicator> split(std::optional<int> color, int key = 0);

  /// Gives the ranks that call this within `timeout` of each other a new communicator, in their old order. The default
  /// is the communicator's own timeout; nobody waits for a dead rank. A rank that comes too late gets Timeout, and
  /// has left. If another rank is lost meanwhile it throws PeerLost, and may be called again, unless the ranks span
  /// machines: see docs/machines.md.
  [[nodiscard]] Communicator shrink(std::optional<std::chrono::milliseconds> timeout = {});

  /// Waits for this rank's queued operations, and leaves. Not collective. Closing twice is harmless.
  /// Once it has left, it throws the communicator's failure, unless an earlier call has.
  void close();

 private:
  friend detail::Context& detail::context_of(const Communicator& comm);
  explicit Communicator(std::unique_ptr<detail::Context> context);
  std::shared_ptr<const detail::Allocation> allocate_elements(std::size_t count, std::size_t element_bytes);

  std::unique_ptr<detail::Context> context_;
  int rank_;
  int size_;
  int machines_;
  std::vector<int> machine_of_;
  Memory memory_;
  std::optional<int> gpu_;
};

}  // namespace peerheap
