#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "nccl/library.hpp"
#include "nccl/wait_policy.hpp"

namespace peerheap::nccl {

struct Transfer {
  int peer;
  std::byte* data;
  std::size_t bytes;
  bool sends;
};

/// Owns a ncclComm_t. Thread-safe, but NCCL takes one call on it at a time. Destroying it never waits.
class Comm : public std::enable_shared_from_this<Comm> {
 public:
  enum class Purpose : std::uint8_t {
    hosts,    ///< a few bytes at a time, on one block
    network,  ///< what it has sent is flushed before it goes
    windows,
  };

  /// Where the ranks meet: an id that one has made, or else the address at which rank 0 is to listen.
  struct Meeting {
    std::optional<Id> id;
    std::string address{};
  };

  /// For PendingComm. It does not wait, unless NCCL_COMM_BLOCKING says so. Gives `in_progress`, or NCCL's error.
  static int start_joining(const Id& id, int rank, int size, ncclComm** handle);

  /// NCCL listens for the id's ranks on a thread of this process, until they have come. It serves one communicator.
  static Id make_id();

  /// Collective, as are all calls that take a WaitPolicy. They throw InvalidArgument for what NCCL refuses; after
  /// any other error the Comm is stopped. The ranks must have just met for `split`, `connect` and to share an id.
  static std::shared_ptr<Comm> join(const Meeting& meeting, int rank, int size, std::optional<int> gpu, Purpose purpose,
                                    const WaitPolicy& policy);

  /// For the ranks of a host group, which fails if they do not meet.
  static std::shared_ptr<Comm> join(bootstrap::HostGroup& host_group, const char* operation, std::optional<int> gpu,
                                    Purpose purpose);

  /// A communicator of the user's, which is never stopped or destroyed.
  static std::shared_ptr<Comm> borrow(ncclComm* handle);

  /// Null without a colour.
  std::shared_ptr<Comm> split(std::optional<int> color, int key, Purpose purpose, const WaitPolicy& policy);

  Comm(ncclComm* handle, std::optional<Purpose> purpose);
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::optional<int> gpu() const { return gpu_; }

  /// Valid while this object lives, if its purpose is `windows`.
  [[nodiscard]] ncclComm* handle() const { return handle_; }

  /// The same for users, whose graphs may hold it. If the Comm is stopped, it is never freed.
  [[nodiscard]] ncclComm* lend() {
    lent_ = true;
    return handle_;
  }

  /// Each rank's bytes, which may differ in length.
  std::vector<std::string> all_gather(const std::string& mine, const WaitPolicy& policy);

  /// Makes the connections now, which NCCL would else do in the first transfer, with the host waiting for the peer.
  void connect(std::span<const int> peers, const WaitPolicy& policy);

  /// Zeroed host memory that NCCL can reach.
  [[nodiscard]] std::shared_ptr<std::byte> host_bytes(std::size_t bytes) const;

  /// Any other call that waits for peers. It returns NCCL's result, and must own all that it uses.
  void call(const char* what, const WaitPolicy& policy, std::function<int(ncclComm*, CUstream_st*)> function);

  /// Enqueues them as one group. Returns false if NCCL refused, or the Comm is stopped.
  bool transfer(std::span<const Transfer> transfers, CUstream_st* stream) noexcept;

  /// What NCCL has reported, if anything. It makes no CUDA call.
  std::optional<std::string> error();

  /// Ends the waits of NCCL's kernels and calls, soon. It does not wait, and windows stay mapped.
  void stop() noexcept;

 private:
  /// Keeps the handle from being aborted during `function`. Gives nothing if the Comm is stopped.
  std::optional<int> use(const std::function<int(ncclComm*)>& function);
  void note(int result);
  [[nodiscard]] int group(std::span<const Transfer> transfers, CUstream_st* stream) const;
  void end_waits();

  ncclComm* handle_;
  std::optional<Purpose> purpose_;
  int rank_ = 0;
  int size_ = 0;
  std::optional<int> gpu_;
  std::shared_ptr<std::byte> slots_;

  std::atomic<bool> in_graphs_ = false;
  std::atomic<bool> lent_ = false;
  std::mutex mutex_;
  int users_ = 0;
  bool stopped_ = false;
  bool aborted_ = false;
  std::optional<std::string> error_;
};

}  // namespace peerheap::nccl
