#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "arguments.hpp"
#include "base/os/process.hpp"
#include "gil_release.hpp"
#include "peerheap/communicator.hpp"
#include "peerheap/peerheap.h"
#include "runtime/context.hpp"

namespace peerheap::python {

/// What an interruption does to the communicator. A kernel on the CPU ends only if it fails; other waits end by
/// themselves.
enum class Interrupted : std::uint8_t { as_the_library_decides, fails };

/// A Communicator as Python needs it: any thread may close or drop it while others are inside a call.
/// The GIL guards its members.
class Rank {
 public:
  explicit Rank(Communicator comm);

  /// A capsule of the communicator's handle in the C API, which finds it closed once this has let go. Its user must
  /// keep its own calls apart from `close`, `drop` and this object's end.
  [[nodiscard]] nanobind::capsule c_handle() const;

  /// Throws InvalidArgument if the communicator cannot be used now. Run no Python code while you hold the result:
  /// that code could call `close`, which would wait for it.
  [[nodiscard]] std::shared_ptr<Communicator> open(const char* operation) const {
    if (!comm_) refuse(operation, "the communicator is closed");
    if (inside_own_handler())
      refuse(operation, "a signal handler cannot use the communicator whose wait it has interrupted");
    return comm_;
  }

  /// Runs `work(communicator)` without the GIL.
  template <class Work>
  void use(const char* operation, const Work& work, Interrupted interrupted = Interrupted::as_the_library_decides) {
    const auto comm = open(operation);
    run_without_gil([&] { work(*comm); }, in_handler_,
                    [&] {
                      if (interrupted == Interrupted::fails) detail::context_of(*comm).give_up(operation);
                    });
  }

  /// Gives what `check` makes of the arguments of a collective of the hosts. If it refuses them, so do the other ranks.
  template <class Check>
  auto check_for_all(const char* operation, const Check& check) {
    try {
      return check();
    } catch (const InvalidArgument& refusal) {
      use(operation, [&](Communicator& comm) { detail::context_of(comm).refuse_on_all_ranks(operation, refusal); });
      throw;
    }
  }

  [[nodiscard]] std::optional<int> gpu() const { return gpu_; }
  [[nodiscard]] bool closed() const { return !comm_; }
  void close();

  /// Leaves without waiting, as garbage collection would.
  void drop() { comm_.reset(); }

 private:
  [[nodiscard]] bool inside_own_handler() const { return in_handler_ && on_main_thread(); }

  std::optional<int> gpu_;
  std::shared_ptr<peerheap_comm> handle_;
  std::shared_ptr<Communicator> comm_;
  unsigned fork_generation_ = os::fork_generation();
  bool in_handler_ = false;
};

using RankClass = nanobind::class_<Rank>;

// One source file each.
void bind_life(nanobind::module_& module, RankClass& rank);
void bind_devices(nanobind::module_& module);
void bind_memory(RankClass& rank);
void bind_operations(RankClass& rank);
void bind_collectives(RankClass& rank);
void bind_progress(RankClass& rank);
void bind_layers(RankClass& rank);
void bind_symmetric(RankClass& rank);
void bind_messages(nanobind::module_& module, RankClass& rank);
void bind_experts(nanobind::module_& module, RankClass& rank);
void bind_halo(nanobind::module_& module, RankClass& rank);
void bind_kernel_handle(nanobind::module_& module, RankClass& rank);

}  // namespace peerheap::python
