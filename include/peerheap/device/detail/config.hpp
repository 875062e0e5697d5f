#pragma once

/// Marks a function that is written once for the GPU and the CPU. Users' kernels may use it too.
#if defined(__CUDACC__)
#define PEERHEAP_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PEERHEAP_HOST_DEVICE inline __attribute__((always_inline))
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
