#include "memory/heap/external_allocations.hpp"
#include "peerheap/local.hpp"
#include "runtime/context.hpp"

namespace peerheap {

void* allocate_block(std::optional<int> gpu, std::size_t bytes) {
  if (!gpu) return heap::allocate_block({Memory::host}, bytes);
  void* block = nullptr;
  exec::run_on_gpu_thread(*gpu, [&] { block = heap::allocate_block({Memory::cuda, gpu}, bytes); });
  return block;
}

void free_block(void* block) noexcept {
  heap::release_block(block);
  exec::free_deferred(os::Duration(20));
}

void make_symmetric(Communicator& comm, void* block, std::size_t bytes) {
  detail::context_of(comm).rendezvous(block, bytes);
}

void make_ordinary(Communicator& comm, void* block) {
  detail::context_of(comm).heap().dismiss(static_cast<std::byte*>(block));
}

}  // namespace peerheap
