// The accesses through which ranks synchronise, with one meaning on the GPU and the CPU.
#pragma once

#include <cstdint>

#include "peerheap/device/detail/config.hpp"
#include "peerheap/device/detail/ptx.hpp"

namespace peerheap::device::detail {

using Word = std::uint64_t;

/// Two words that move in one instruction on a GPU, and may still arrive apart.
struct alignas(16) WordPair {
  Word first;
  Word second;
};

enum class Order : std::uint8_t {
  relaxed,
  synchronizing,  ///< a store releases and a load acquires
  cpu_only,       ///< synchronizing on the CPU; relaxed on a GPU, where the end of a kernel does the same job
};

template <Order order>
PEERHEAP_HOST_DEVICE Word load(const Word* address) {
#if defined(__CUDA_ARCH__)
  return order == Order::synchronizing ? ptx::load_acquire(address) : ptx::load_relaxed(address);
#else
  return __atomic_load_n(address, order == Order::relaxed ? __ATOMIC_RELAXED : __ATOMIC_ACQUIRE);
#endif
}

template <Order order>
PEERHEAP_HOST_DEVICE void store(Word* address, Word value) {  // NOLINT(readability-non-const-parameter)
#if defined(__CUDA_ARCH__)
  order == Order::synchronizing ? ptx::store_release(address, value) : ptx::store_relaxed(address, value);
#else
  __atomic_store_n(address, value, order == Order::relaxed ? __ATOMIC_RELAXED : __ATOMIC_RELEASE);
#endif
}

template <Order order>
PEERHEAP_HOST_DEVICE WordPair load(const WordPair* address) {
#if defined(__CUDA_ARCH__)
  WordPair pair;
  order == Order::synchronizing ? ptx::load_acquire(address, pair.first, pair.second)
                                : ptx::load_relaxed(address, pair.first, pair.second);
  return pair;
#else
  return {load<order>(&address->first), load<order>(&address->second)};
#endif
}

template <Order order>
PEERHEAP_HOST_DEVICE void store(WordPair* address, WordPair pair) {
#if defined(__CUDA_ARCH__)
  order == Order::synchronizing ? ptx::store_release(address, pair.first, pair.second)
                                : ptx::store_relaxed(address, pair.first, pair.second);
#else
  store<order>(&address->first, pair.first);
  store<order>(&address->second, pair.second);
#endif
}

/// For a user's word, of 32 or 64 bits.
template <class Unsigned>
PEERHEAP_HOST_DEVICE Unsigned acquire(const Unsigned* address) {
#if defined(__CUDA_ARCH__)
  return ptx::load_acquire(address);
#else
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
#endif
}

// NOLINTNEXTLINE(readability-non-const-parameter)
PEERHEAP_HOST_DEVICE void release(std::uint32_t* address, std::uint32_t value) {
#if defined(__CUDA_ARCH__)
  ptx::store_release(address, value);
#else
  __atomic_store_n(address, value, __ATOMIC_RELEASE);
#endif
}

/// Whether this thread was the first to store `value`. For a rank's private memory only: links may have no atomics.
PEERHEAP_HOST_DEVICE bool claim(Word* address, Word value) {  // NOLINT(readability-non-const-parameter)
#if defined(__CUDA_ARCH__)
  return ptx::exchange(address, value) != value;
#else
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED) != value;
#endif
}

/// Whether the word was still `expected`, and so is now `value`. Like `claim`, for private memory only.
// NOLINTNEXTLINE(readability-non-const-parameter)
PEERHEAP_HOST_DEVICE bool replace(Word* address, Word expected, Word value) {
#if defined(__CUDA_ARCH__)
  return ptx::compare_exchange(address, expected, value) == expected;
#else
  return __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
#endif
}

/// Returns what the word was before. Like `claim`, for private memory only.
template <Order order>
PEERHEAP_HOST_DEVICE Word add(Word* address, Word value) {  // NOLINT(readability-non-const-parameter)
#if defined(__CUDA_ARCH__)
  return order == Order::synchronizing ? ptx::add_acquire_release(address, value) : ptx::add_relaxed(address, value);
#else
  Word old = __atomic_fetch_add(address, value, order == Order::relaxed ? __ATOMIC_RELAXED : __ATOMIC_ACQ_REL);
  asm("" : "+r"(old));  // GCC 12.2 compiles `value += fetch_add(value)` to `old + old`
  return old;
#endif
}

/// The same in `cpu_only` order with no result, for which a GPU's thread would wait half a microsecond.
PEERHEAP_HOST_DEVICE void accumulate(Word* address, Word value) {  // NOLINT(readability-non-const-parameter)
#if defined(__CUDA_ARCH__)
  ptx::accumulate(address, value);
#else
  __atomic_fetch_add(address, value, __ATOMIC_ACQ_REL);
#endif
}

/// Stores `value`, and makes that visible everywhere before any later write of this thread.
PEERHEAP_HOST_DEVICE void store_and_flush(Word* address, Word value) {  // NOLINT(readability-non-const-parameter)
#if defined(__CUDA_ARCH__)
  ptx::store_relaxed(address, value);
  ptx::fence();
#else
  __atomic_exchange_n(address, value, __ATOMIC_SEQ_CST);  // ThreadSanitizer cannot follow a fence that stands alone
#endif
}

/// Makes this thread's writes visible everywhere before a later `cpu_only` store, which on the CPU does that itself.
PEERHEAP_HOST_DEVICE void flush_gpu_writes() {
#if defined(__CUDA_ARCH__)
  ptx::fence();
#endif
}

/// The same for the other threads of this GPU alone, in a third of the time. Only for a rank's private memory.
PEERHEAP_HOST_DEVICE void flush_within_gpu() {
#if defined(__CUDA_ARCH__)
  ptx::fence_within_gpu();
#endif
}

/// After `store_and_flush`, which on the CPU does this itself: for two threads that each write, and then read the
/// other's.
PEERHEAP_HOST_DEVICE void order_gpu_stores_before_loads() {
#if defined(__CUDA_ARCH__)
  ptx::fence_in_total_order();
#endif
}

/// Keeps this thread's earlier loads before its later ones, on a CPU. On x86 that takes no instruction.
PEERHEAP_HOST_DEVICE void finish_cpu_loads() {
#if !defined(__CUDA_ARCH__) && !defined(__SANITIZE_THREAD__)
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
#endif
}

/// Whether a counter that only grows has got to `target`, across wraparound.
PEERHEAP_HOST_DEVICE bool reached(Word counter, Word target) {
  return static_cast<std::int64_t>(counter - target) >= 0;
}

}  // namespace peerheap::device::detail
