// The answers of a build that was made without CUDA.
#include <unistd.h>

#include "exec/cuda/deferred_free.hpp"
#include "exec/cuda/gpu.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::exec {

std::string why_no_gpu() { return "peerheap was built without CUDA: no toolkit was found, or PEERHEAP_CUDA was OFF"; }
int gpu_count() { return 0; }
bool overlooks_gpus() { return ::access("/dev/nvidiactl", F_OK) == 0; }
std::string uuid_of(int /*ordinal*/) { throw Error(why_no_gpu()); }
Gpu describe_gpu(int /*ordinal*/) { throw Error(why_no_gpu()); }
int current_ordinal() { throw Error(why_no_gpu()); }
void set_current_ordinal(int /*ordinal*/) { throw Error(why_no_gpu()); }
Gpu open_gpu(std::optional<int> /*wanted*/, int /*rank*/) { throw Error(why_no_gpu()); }
bool loads_kernels_lazily() { return false; }
bool is_gpu_memory(const void* /*address*/) { return false; }
bool has_blas() { return false; }
void notice_driver() {}
bool falls_idle(int /*gpu*/, os::Duration /*wait limit*/) { return true; }
void free_deferred(os::Duration /*wait limit*/) {}

void run_on_gpu_thread(int /*gpu*/, const std::function<void()>& /*work*/) { throw Error(why_no_gpu()); }
void run_beside_captures(int /*gpu*/, const std::function<void()>& /*work*/) { throw Error(why_no_gpu()); }
void run_on_own_stream(int /*gpu*/, const std::function<void(CUstream_st*)>& /*work*/) { throw Error(why_no_gpu()); }
std::shared_ptr<std::byte> allocate_pinned(int /*gpu*/, std::size_t /*bytes*/) { throw Error(why_no_gpu()); }
std::shared_ptr<std::byte> defer_free_when_dropped(int /*gpu*/, std::shared_ptr<std::byte> memory) { return memory; }
bool is_being_captured(CUstream_st* /*stream*/) noexcept { return false; }
void clear_on_gpu(int /*gpu*/, void* /*destination*/, std::size_t /*bytes*/) { throw Error(why_no_gpu()); }
bool read_if_on_gpu(int /*gpu*/, void* /*destination*/, const void* /*source*/, std::size_t /*bytes*/) { return false; }

std::unique_ptr<Executor> make_cuda_executor(const Gpu& /*gpu*/, CudaExecutorOptions /*options*/) {
  throw Error(why_no_gpu());
}

}  // namespace peerheap::exec
