// Sums a symmetric buffer over all ranks, on the GPU.
//
//   peerheap launch -n 4 -- build/bin/example-all-reduce-gpu
#include <cstdio>
#include <peerheap/peerheap.hpp>

namespace {

__global__ void fill(float* data, float value) { data[threadIdx.x] = value; }

}  // namespace

int main() try {
  auto comm = peerheap::Communicator::from_env({.memory = peerheap::Memory::cuda});  // also chooses this rank's GPU
  const auto x = comm.allocate<float>(1024);

  cudaStream_t stream = cudaStreamPerThread;
  fill<<<1, 1024, 0, stream>>>(x.data(), static_cast<float>(comm.rank() + 1));
  peerheap::all_reduce(comm, x, x, stream);  // enqueues and returns
  comm.synchronize(stream);                  // throws PeerLost, Timeout or Mismatch

  float sum = 0;
  if (cudaMemcpy(&sum, x.data(), sizeof(sum), cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
  std::printf("rank %d: %g\n", comm.rank(), sum);
  return 2 * static_cast<int>(sum) == comm.size() * (comm.size() + 1) ? 0 : 1;
} catch (const peerheap::Error& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
