// Sums a vector over all ranks, on the CPU.
//
//   peerheap launch -n 4 -- build/bin/example-all-reduce
#include <cstdio>
#include <peerheap/peerheap.hpp>
#include <vector>

int main() try {
  auto comm = peerheap::Communicator::from_env({.memory = peerheap::Memory::host});
  std::vector<int> values(1000, comm.rank() + 1);
  peerheap::all_reduce(comm, values, values);
  std::printf("rank %d: %d\n", comm.rank(), values.back());
} catch (const peerheap::Error& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
