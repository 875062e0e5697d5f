// What stands behind a ncclComm_t that the drop-in has given out.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "errors.hpp"

namespace peerheap_nccl {

/// What a ncclConfig_t says that peerheap can heed.
struct Settings {
  bool blocking = true;
  int max_blocks = 0;

  /// These, changed by what `config` defines.
  [[nodiscard]] Settings with(const Config* config) const;
};

/// A ncclRedOp_t, as the C API needs it.
struct Reduction {
  peerheap_reduce_op op = PEERHEAP_SUM;
  bool multiplies = false;  // each rank's input first, by its own factor
  int type = 0;             // of that factor
  std::uint64_t factor = 0;
  const void* factor_on_device = nullptr;  // in place of `factor`
};

struct Registration {
  bool operator==(const Registration&) const = default;

  void* data;
  bool is_symmetric;
};

struct FreeBlock {
  void operator()(void* block) const { peerheap_free_block(block); }
};

class Comm : public std::enable_shared_from_this<Comm> {
 public:
  /// It has a handle until `forget`, and no peers until a set-up ends with `serve_with` or `pass_to`.
  static std::shared_ptr<Comm> make(int gpu, Settings settings);

  /// Throws Error for a handle that is not ours, or no longer.
  static std::shared_ptr<Comm> find(Handle handle);

  Comm(Handle own_handle, int own_gpu, Settings own_settings)
      : handle(own_handle), gpu(own_gpu), settings(own_settings) {}
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm() { peerheap_comm_destroy(core_); }

  /// Returns false if another thread has done it first.
  bool forget();

  /// After `forget`: whether no other thread is in a call on it.
  [[nodiscard]] bool has_one_user() const { return weak_from_this().use_count() == 1; }

  /// `name` is the same on all ranks, and on no other communicator.
  void serve_with(peerheap_comm* core, std::uint64_t name, const char* why);
  void pass_to(Handle real) { real_ = real; }

  /// Null unless NVIDIA's library serves it.
  [[nodiscard]] Handle real() const { return real_; }

  /// Null unless peerheap serves it.
  [[nodiscard]] peerheap_comm* core_or_null() const { return core_; }

  /// Throws Error if a set-up goes on in the background.
  void check_ready() const;

  /// Both throw Error if it was never set up, and the second also if it is revoked or finalized.
  [[nodiscard]] peerheap_comm* core() const;
  [[nodiscard]] peerheap_comm* usable_core() const;

  /// These throw as `core` does.
  [[nodiscard]] int rank() const { return (void)core(), info_.rank; }
  [[nodiscard]] int size() const { return (void)core(), info_.size; }
  [[nodiscard]] std::uint64_t name() const { return (void)core(), name_; }

  /// A set-up is a call that waits for peers on the host. ncclCommGetAsyncError shows its progress and its failure.
  void begin_set_up() { ++set_ups_; }
  void end_set_up(const std::exception_ptr& failure);
  [[nodiscard]] bool is_setting_up() const { return set_ups_ != 0; }
  void throw_if_set_up_failed() const;

  const Handle handle;
  const int gpu;  // -1 on the CPU
  const Settings settings;

  std::atomic<bool> aborted = false;  // which ends a set-up
  std::atomic<bool> revoked = false;
  std::atomic<bool> finalized = false;

  /// All ranks count these alike, to name the communicators that come of this one.
  std::uint64_t splits = 0;
  std::map<std::string, std::uint64_t> shrinks;  // by who is excluded, since those do not count it
  std::uint64_t growths = 0;

  std::mutex mutex;                     // for the rest
  std::map<int, Reduction> reductions;  // by ncclRedOp_t
  std::unique_ptr<void, FreeBlock> scratch;
  std::map<Window, Registration> windows;

 private:
  std::atomic<peerheap_comm*> core_ = nullptr;
  std::atomic<Handle> real_ = nullptr;
  peerheap_comm_info info_{};
  std::uint64_t name_ = 0;
  std::atomic<int> set_ups_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

/// Of the calling thread; -1 on the CPU.
inline int current_gpu() {
  int gpu = -1;
  check(peerheap_current_gpu(&gpu));
  return gpu;
}

/// Runs `work` on this thread. Its waits in the C API end early once `should_stop` is true.
void run_interruptibly(const std::function<void()>& work, const std::function<bool()>& should_stop);

/// An object that outlives the static ones, as the threads and exit handlers that use it do.
template <class T>
T& immortal() {
  static auto* const object = new T;
  return *object;
}

}  // namespace peerheap_nccl
