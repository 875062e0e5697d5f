// Compiles for the CPU the lists of kernels that are included after it.
#pragma once

#include <cstring>

#include "exec/host/host_kernel.hpp"

#define PEERHEAP_REGISTER_KERNELS(List) static const bool List##_on_cpu = exec::register_for_cpu(List{});

#include "kernel/registry.hpp"

namespace peerheap::exec {

template <class Kernel>
void run_on_cpu(const LaneGroup& group, kernel::Grid grid, const void* args) {
  // A copy that no store can alias, so that the loops keep it in registers.
  typename Kernel::Args local;
  std::memcpy(&local, args, sizeof(local));
  Kernel::run(group, grid, local);
}

template <class... Kernel>
bool register_for_cpu(kernel::KernelList<Kernel...> /*list*/) noexcept {
  ((kernel::compiled<Kernel>.on_cpu = reinterpret_cast<void (*)()>(HostKernel{&run_on_cpu<Kernel>})), ...);
  return true;
}

}  // namespace peerheap::exec
