// Replaces some of the library's CPU kernels, and its view of a closed socket. CMakeLists.txt changes the headers.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace {

/// It allocates nothing, since `operator new` asks it.
bool has_value(const char* variable, std::string_view value) {
  const char* found = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): nothing sets one here
  return found != nullptr && found == value;
}

bool is_planted(const char* fault) { return has_value("PEERHEAP_PLANT", fault); }

}  // namespace

#include "exec/host/host_kernel.hpp"
#include "kernel/reduce_args.hpp"
#include "ops/all_reduce/kernels.hpp"
#include "runtime/links/kernels.hpp"

namespace {

using namespace peerheap;
using exec::LaneGroup;
using kernel::Grid;

/// A type of this file's own, so that the linker cannot take the library's copies of the templates.
struct PlantedGroup : LaneGroup {};

template <class Kernel>
exec::HostKernel original = nullptr;

template <class Kernel>
void replace(exec::HostKernel planted) {
  original<Kernel> = exec::host_kernel(&kernel::compiled<Kernel>);
  kernel::compiled<Kernel>.on_cpu = reinterpret_cast<void (*)()>(planted);
}

/// Flips a bit of rank 1's result, in calls of at least so many bytes.
template <class Kernel, std::size_t least_bytes>
void spoil_result() {
  replace<Kernel>([](const LaneGroup& group, Grid grid, const void* args) {
    original<Kernel>(group, grid, args);
    const kernel::Collective& call = static_cast<const kernel::AllReduceArgs*>(args)->collective;
    if (grid.piece == 0 && call.workspace.comm.rank == 1 && call.nan_bytes >= least_bytes)
      call.output[0] ^= std::byte{1};
  });
}

template <template <class> class Kernel, std::size_t least_bytes>
void spoil_sums() {
  using enum kernel::Specialization;
  spoil_result<Kernel<kernel::Reduction<float, sum_of_2>>, least_bytes>();
  spoil_result<Kernel<kernel::Reduction<float, any>>, least_bytes>();
  spoil_result<Kernel<kernel::Reduction<double, any>>, least_bytes>();
  spoil_result<Kernel<kernel::Reduction<Float16, any>>, least_bytes>();
  spoil_result<Kernel<kernel::Reduction<BFloat16, any>>, least_bytes>();
}

bool plant() noexcept {
  replace<kernel::OrderingTest>([](const LaneGroup& group, Grid grid, const void* args) {
    kernel::OrderingTest::run(PlantedGroup{group}, grid, *static_cast<const kernel::OrderingTest::Args*>(args));
  });
  if (is_planted("wrong_sum")) spoil_sums<kernel::AllReducePush, 1>();
  if (is_planted("wrong_large_sum")) {
    spoil_sums<kernel::AllReduceOneShot, std::size_t{4} << 20>();
    spoil_sums<kernel::AllReduceTwoShot, std::size_t{4} << 20>();
  }
  if (is_planted("dead_link")) {
    replace<kernel::LinkTimer>([](const LaneGroup& group, Grid grid, const void* args) {
      if (static_cast<const kernel::LinkTimer::Args*>(args)->collective.workspace.comm.rank == 0)
        original<kernel::LinkTimer>(group, grid, args);
    });
  }
  if (is_planted("hang"))
    replace<kernel::LinkTimer>([](const LaneGroup& /*group*/, Grid /*grid*/, const void* /*args*/) {
      std::this_thread::sleep_for(std::chrono::minutes(10));
    });
  return true;
}

}  // namespace

/// One rank cannot allocate the race's arrays, while its peer goes on to their next meeting.
void* operator new(std::size_t bytes) {
  const bool is_denied = bytes >= (std::size_t{8} << 20) && bytes < (std::size_t{9} << 20) &&
                         is_planted("one_rank_throws") && has_value("PEERHEAP_RANK", "1");
  void* memory = is_denied ? nullptr : std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's are reserved
extern "C" ssize_t recvmsg(int socket, msghdr* header, int flags) {
  static const bool has_planted = plant();  // by the first message between ranks, all kernels are registered
  const ssize_t length = syscall(SYS_recvmsg, socket, header, flags);
  if (length == 0 && is_planted("crash_at_a_death") && has_value("PEERHEAP_MEMORY", "host"))
    ::_exit(3);  // in the second job
  if (length > 0 || !has_planted || !is_planted("unseen_death")) return length;
  errno = EAGAIN;
  return -1;
}
