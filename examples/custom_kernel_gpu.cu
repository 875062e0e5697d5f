// Runs custom_kernel.hpp on the GPU, with a block for each part.
//
//   peerheap launch -n 4 -- build/bin/example-custom-kernel-gpu
#include <cstdio>
#include <peerheap/peerheap.hpp>
#include <vector>

#include "custom_kernel.hpp"

namespace {

__global__ void kernel(peerheap::device::CommunicatorView comm, peerheap::device::BufferView<int> all) {
  example::square_and_gather(peerheap::device::Block{}, comm, all, static_cast<int>(blockIdx.x),
                             static_cast<int>(gridDim.x));
}

}  // namespace

int main() try {
  auto comm = peerheap::Communicator::from_env({.memory = peerheap::Memory::cuda});
  const auto all = comm.allocate<int>(example::shard * static_cast<std::size_t>(comm.size()));
  kernel<<<4, 256, 0, cudaStreamPerThread>>>(comm.device_view(), all.device_view());
  comm.synchronize(cudaStreamPerThread);

  std::vector<int> values(all.size());
  if (cudaMemcpy(values.data(), all.data(), all.size() * sizeof(int), cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
  if (!example::holds_squares(values.data(), values.size())) return 1;
  std::printf("rank %d has all %d shards\n", comm.rank(), comm.size());
} catch (const peerheap::Error& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
