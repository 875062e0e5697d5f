// The catalog, compiled for the CPU.
#include "exec/host/kernels.hpp"

#include <array>

#include "protocol/catalog.hpp"

namespace peerheap::exec {
namespace {

template <class Kernel>
void run(const LaneGroup& group, protocol::Grid grid, const void* args) {
  // A copy that no store can alias, so that the loops keep it in registers.
  typename Kernel::Args local;
  std::memcpy(&local, args, sizeof(local));
  Kernel::run(group, grid, local);
}

template <std::size_t... id>
constexpr std::array<HostKernel, sizeof...(id)> make_table(std::index_sequence<id...> /*ids*/) {
  return {&run<protocol::KernelAt<id>>...};
}

}  // namespace

HostKernel host_kernel(std::size_t id) {
  static constexpr auto table = make_table(std::make_index_sequence<protocol::kernel_count>{});
  return table[id];
}

}  // namespace peerheap::exec
