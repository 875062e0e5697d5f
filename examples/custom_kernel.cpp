// Runs custom_kernel.hpp on the CPU, where it can be debugged.
//
//   peerheap launch -n 4 -- build/bin/example-custom-kernel
#include "custom_kernel.hpp"

#include <cstdio>
#include <peerheap/peerheap.hpp>

int main() try {
  auto comm = peerheap::Communicator::from_env({.memory = peerheap::Memory::host});
  const auto all = comm.allocate<int>(example::shard * static_cast<std::size_t>(comm.size()));
  example::square_and_gather(peerheap::device::Thread{}, comm.device_view(), all.device_view(), 0, 1);
  comm.synchronize();

  if (!example::holds_squares(all.data(), all.size())) return 1;
  std::printf("rank %d has all %d shards\n", comm.rank(), comm.size());
} catch (const peerheap::Error& error) {
  (void)std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
