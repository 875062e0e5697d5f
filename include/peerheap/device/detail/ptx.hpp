// All of the library's inline PTX. Every access has system scope, since a peer may be another GPU.
#pragma once

#if defined(__CUDA_ARCH__)

#include <cstdint>

namespace peerheap::device::detail::ptx {

using std::uint32_t;
using std::uint64_t;

// Naming the state space saves the hardware a check, on the path that every poll takes.
__device__ __forceinline__ uint64_t global(const void* address) { return __cvta_generic_to_global(address); }

__device__ __forceinline__ uint64_t load_relaxed(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(global(address)) : "memory");
  return value;
}

__device__ __forceinline__ uint64_t load_acquire(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(global(address)) : "memory");
  return value;
}

__device__ __forceinline__ uint32_t load_acquire(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.b32 %0, [%1];" : "=r"(value) : "l"(global(address)) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(uint64_t* address, uint64_t value) {
  asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(global(address)), "l"(value) : "memory");
}

__device__ __forceinline__ void store_release(uint32_t* address, uint32_t value) {
  asm volatile("st.release.sys.global.b32 [%0], %1;" ::"l"(global(address)), "r"(value) : "memory");
}

__device__ __forceinline__ void store_release(uint64_t* address, uint64_t value) {
  asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(global(address)), "l"(value) : "memory");
}

// Each half of a v2.b64 access is atomic by itself. Nothing is promised of the two together.
__device__ __forceinline__ void load_relaxed(const void* address, uint64_t& a, uint64_t& b) {
  asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(global(address)) : "memory");
}

__device__ __forceinline__ void load_acquire(const void* address, uint64_t& a, uint64_t& b) {
  asm volatile("ld.acquire.sys.global.v2.b64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(global(address)) : "memory");
}

__device__ __forceinline__ void store_relaxed(void* address, uint64_t a, uint64_t b) {
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(global(address)), "l"(a), "l"(b) : "memory");
}

// These two do nothing if `wanted` is 0. The compiler would branch round each, and work out its address in the branch.
__device__ __forceinline__ void load_relaxed_if(uint32_t wanted, const void* address, uint64_t& a, uint64_t& b) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2]; }"
               : "+l"(a), "+l"(b)
               : "l"(global(address)), "r"(wanted)
               : "memory");
}

__device__ __forceinline__ void store_relaxed_if(uint32_t wanted, void* address, uint64_t a, uint64_t b) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.v2.b64 [%0], {%1, %2}; }" ::"l"(global(address)),
      "l"(a), "l"(b), "r"(wanted)
      : "memory");
}

__device__ __forceinline__ void store_release(void* address, uint64_t a, uint64_t b) {
  asm volatile("st.release.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(global(address)), "l"(a), "l"(b) : "memory");
}

__device__ __forceinline__ uint64_t exchange(uint64_t* address, uint64_t value) {
  uint64_t old;
  asm volatile("atom.relaxed.sys.global.exch.b64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(global(address)), "l"(value)
               : "memory");
  return old;
}

__device__ __forceinline__ uint64_t compare_exchange(uint64_t* address, uint64_t expected, uint64_t value) {
  uint64_t old;
  asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %2, %3;"
               : "=l"(old)
               : "l"(global(address)), "l"(expected), "l"(value)
               : "memory");
  return old;
}

__device__ __forceinline__ uint64_t add_relaxed(uint64_t* address, uint64_t value) {
  uint64_t old;
  asm volatile("atom.relaxed.sys.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(global(address)), "l"(value)
               : "memory");
  return old;
}

__device__ __forceinline__ uint64_t add_acquire_release(uint64_t* address, uint64_t value) {
  uint64_t old;
  asm volatile("atom.acq_rel.sys.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(global(address)), "l"(value)
               : "memory");
  return old;
}

__device__ __forceinline__ void accumulate(uint64_t* address, uint64_t value) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(global(address)), "l"(value) : "memory");
}

__device__ __forceinline__ void fence_within_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
__device__ __forceinline__ void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
__device__ __forceinline__ void fence_in_total_order() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Both are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global(address)), "r"(bytes) : "memory");
#endif
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Keeps the compiler from putting off the arithmetic that leads to a value.
__device__ __forceinline__ void compute_now(uint64_t value) { asm volatile("" ::"l"(value)); }

// The same, and it forgets how the value came about, so that it does not work that out again at each use.
template <class T>
__device__ __forceinline__ void keep(T& value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

// The assembler moves the wait ahead of all arithmetic, but not ahead of an event for profilers that depends on it.
// That event has no other effect.
__device__ __forceinline__ void finish_arithmetic(uint64_t result) {
  asm volatile("{ .reg .pred p; setp.eq.u64 p, %0, 0; @p pmevent 0; }" ::"l"(result) : "memory");
}

__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The policy is an operand, since of two predicated loads to one register the second would wait for the first.
__device__ __forceinline__ uint4 load_vector(const void* address, bool evict_first) {
  uint64_t first;
  uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  uint4 value;
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(global(address)), "l"(evict_first ? first : normal)
               : "memory");
  return value;
}

__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ float widen_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ uint32_t narrow_float16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t narrow_bfloat16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 890
__device__ __forceinline__ uint32_t narrow_e4m3(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

}  // namespace peerheap::device::detail::ptx

#endif
