// What the rest of the library needs of CUDA, in terms that need no toolkit. A build without one has no_gpu.cpp.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/os/process.hpp"
#include "base/os/wait.hpp"
#include "exec/executor.hpp"

namespace peerheap::exec {

/// What is kept free of work that waits for a copy, since a copy within one GPU needs multiprocessors too.
inline constexpr int multiprocessors_for_copies = 4;

struct Gpu {
  int ordinal = 0;
  std::string name;
  std::string uuid;
  int multiprocessors = 0;
  int capability = 0;  // 90 for sm_90
  std::size_t bytes = 0;
  bool under_mps = false;
};

/// It is 0 only if there is no driver or no device. Throws Error if CUDA cannot start for another reason.
int gpu_count();

/// For a count of 0.
std::string why_no_gpu();

/// Whether this is a build without CUDA, on a machine that has a GPU.
bool overlooks_gpus();

std::string uuid_of(int ordinal);
Gpu describe_gpu(int ordinal);

/// Of the calling thread.
int current_ordinal();
void set_current_ordinal(int ordinal);

/// Chooses as CommunicatorOptions::gpu says, and starts CUDA on that GPU.
Gpu open_gpu(std::optional<int> wanted, int rank);

bool loads_kernels_lazily();

/// Whether the CPU would fault on this address because it is on a GPU. It does not load or start CUDA, and knows of the
/// driver only if that was loaded by the time of the last `notice_driver`.
bool is_gpu_memory(const void* address);
void notice_driver();

/// Whether all that the GPU's streams now hold ends within `wait_limit`.
bool falls_idle(int gpu, os::Duration wait_limit);

/// Frees the memory whose freeing was deferred (see deferred_free.hpp), if all GPUs that the library uses fall idle.
void free_deferred(os::Duration wait_limit);

/// Calls `work` with the GPU current, and CUDA's objections to calls during another thread's capture set aside.
void run_on_gpu_thread(int gpu, const std::function<void()>& work);

/// The same, and `free_deferred` does nothing within it, since its look at all streams would cancel that capture.
void run_beside_captures(int gpu, const std::function<void()>& work);

/// `run_on_gpu_thread` with a stream that lives only this long, since streams share a few hardware queues with the
/// user's. It waits for what `work` has queued there.
void run_on_own_stream(int gpu, const std::function<void(CUstream_st*)>& work);

/// Zeroed host memory that the GPU can reach. It may be dropped while queued work uses it.
std::shared_ptr<std::byte> allocate_pinned(int gpu, std::size_t bytes);

/// Whether cuBLASLt, which the fused matmuls need, can be loaded.
bool has_blas();

bool is_being_captured(CUstream_st* stream) noexcept;

/// It is complete on return, and waits for no other stream.
void clear_on_gpu(int gpu, void* destination, std::size_t bytes);

/// Returns false, and reads nothing, unless `source` is GPU memory.
bool read_if_on_gpu(int gpu, void* destination, const void* source, std::size_t bytes);

/// Through which this process's streams reach a GPU, if the user has said.
inline std::optional<int> chosen_work_queues() { return os::env_integer("CUDA_DEVICE_MAX_CONNECTIONS", 1, 1 << 20); }
inline int work_queues() { return chosen_work_queues().value_or(8); }

struct CudaExecutorOptions {
  bool dependent_launch;
  bool shares_context;  // with other ranks, which are threads of this process
};

/// Loads every kernel, so that no launch has to while another rank's kernel waits.
std::unique_ptr<Executor> make_cuda_executor(const Gpu& gpu, CudaExecutorOptions options);

}  // namespace peerheap::exec
