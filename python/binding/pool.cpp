// The functions behind a torch.cuda.MemPool and PyTorch's symmetric memory. They are found by name, and PyTorch calls
// them from any thread, under its allocator's lock. So they touch neither Python nor a communicator.
#include <cstdio>

#include "exec/cuda/gpu.hpp"
#include "memory/heap/external_allocations.hpp"
#include "peerheap/errors.hpp"

namespace {

using namespace peerheap;

constexpr os::Duration wait_limit{20};

/// Null is all that PyTorch can be told, and it reports that as being out of memory.
void* allocate(const memory::Kind& kind, std::size_t bytes, bool zeroed = false) noexcept {
  try {
    std::unique_ptr<std::byte, decltype(&heap::release_block)> block(heap::allocate_block(kind, bytes),
                                                                     &heap::release_block);
    if (zeroed && kind.gpu) exec::clear_on_gpu(*kind.gpu, block.get(), bytes);
    return block.release();
  } catch (const OutOfMemory&) {
    return nullptr;
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "peerheap: error: the pool cannot allocate: %s\n", error.what());
    return nullptr;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* peerheap_allocate_cuda(std::size_t bytes, int gpu, void* /*stream*/) {
  return allocate({Memory::cuda, gpu}, bytes);
}

void* peerheap_allocate_pinned(std::size_t bytes, int gpu, void* /*stream*/) {
  return allocate({Memory::pinned, gpu}, bytes);
}

void* peerheap_allocate_nccl(std::size_t bytes, int gpu, void* /*stream*/) {
  return allocate({Memory::nccl, gpu}, bytes);
}

/// For PyTorch's symmetric memory. `gpu` is negative for the CPU, where new memory is zero anyway.
void* peerheap_allocate_zeroed(std::size_t bytes, int gpu, int memory) {
  return gpu < 0 ? allocate({Memory::host}, bytes)
                 : allocate({static_cast<Memory>(memory), gpu}, bytes, /*zeroed=*/true);
}

void peerheap_let_go(void* owner) { delete static_cast<std::shared_ptr<const void>*>(owner); }

/// PyTorch calls this only where it could call cudaFree, so it is safe to free what was deferred.
void peerheap_release(void* block, std::size_t /*bytes*/, int gpu, void* /*stream*/) {
  heap::release_block(block);
  if (gpu >= 0) exec::free_deferred(wait_limit);
}
}
#pragma GCC visibility pop
