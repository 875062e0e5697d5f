#pragma once

/// Marks a function that is written once for the GPU and the CPU. Users' kernels may use it too.
#if defined(__CUDACC__)
#define PEERHEAP_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PEERHEAP_HOST_DEVICE inline
#endif

// The cold paths are those that only a failure takes. Kept out of line, they cost the others neither registers nor
// cache.
#if defined(__CUDACC__)
#define PEERHEAP_OUT_OF_LINE __host__ __device__ __noinline__ inline
#define PEERHEAP_COLD PEERHEAP_OUT_OF_LINE
#else
#define PEERHEAP_OUT_OF_LINE __attribute__((noinline)) inline
#define PEERHEAP_COLD __attribute__((noinline, cold)) inline
#endif

#if defined(__CUDA_ARCH__)
#define PEERHEAP_UNROLL _Pragma("unroll")
#define PEERHEAP_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define PEERHEAP_UNROLL
#define PEERHEAP_NO_UNROLL
#else
#define PEERHEAP_UNROLL _Pragma("GCC unroll 16")
#define PEERHEAP_NO_UNROLL
#endif
