#pragma once

/// Marks a function that is written once for the GPU and the CPU. Users' kernels may use it too.
#if defined(__CUDACC__)
#define PEERHEAP_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PEERHEAP_HOST_DEVICE inline
#endif

// For paths that only a failure takes. Kept out of line, they cost the others neither registers nor cache.
#if defined(__CUDACC__)
#define PEERHEAP_COLD __host__ __device__ __noinline__ inline
#else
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
