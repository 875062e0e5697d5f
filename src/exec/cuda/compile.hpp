// Compiles for the GPU the lists of kernels that are included after it.
#pragma once

#include "exec/cuda/kernel_handles.hpp"

#define PEERHEAP_REGISTER_KERNELS(List) static const bool List##_on_gpu = exec::register_for_gpu(List{});

#include "kernel/kernel.hpp"
#include "kernel/registry.hpp"

namespace peerheap::exec {

using kernel::no_offer;
using kernel::warp_size;
using kernel::Word;

/// `device::Block` for one-dimensional launches, which spares each call the arithmetic.
struct LinearBlock : device::Block {
  [[nodiscard]] __device__ static int lane() { return static_cast<int>(threadIdx.x); }
  [[nodiscard]] __device__ static int size() { return static_cast<int>(blockDim.x); }

  /// Warps beyond `lanes` have exited.
  [[nodiscard]] __device__ static Word first(Word offer, int lanes) {
    __shared__ Word of_warp[kernel::block_threads / warp_size];
    const auto in_warp = [](Word value) {
      return __shfl_sync(~0U, value, __ffs(static_cast<int>(__ballot_sync(~0U, value != no_offer))) - 1);
    };
    const auto place = static_cast<int>(threadIdx.x % warp_size);
    offer = in_warp(offer);
    if (place == 0) of_warp[threadIdx.x / warp_size] = offer;
    __syncthreads();
    offer = in_warp(place * warp_size < lanes ? of_warp[place] : no_offer);
    __syncthreads();
    return offer;
  }

  template <class T>
  [[nodiscard]] __device__ static T& shared() {
    static_assert(sizeof(T) <= kernel::shared_limit);
    __shared__ T object;
    return object;
  }
};

// Two blocks must fit an SM, so that two communicators can run at once on a GPU that their ranks fill.
template <class Kernel>
__global__ void __launch_bounds__(kernel::block_threads, 2)
    run_on_gpu(const __grid_constant__ typename Kernel::Args args, Piece piece) {
  Kernel::run(LinearBlock{}, {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x), piece.index, piece.count},
              args);
}

template <class... Kernel>
bool register_for_gpu(kernel::KernelList<Kernel...> /*list*/) noexcept {
  ((kernel::compiled<Kernel>.on_gpu = add_gpu_kernel(reinterpret_cast<const void*>(&run_on_gpu<Kernel>))), ...);
  return true;
}

}  // namespace peerheap::exec
