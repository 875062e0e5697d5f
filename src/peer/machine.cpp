#include "peer/machine.hpp"

#include "base/os/process.hpp"

namespace peerheap::peer {
namespace {

struct Own {
  std::once_flag started;
  std::unique_ptr<Driver> driver;
  std::unique_ptr<Machine> machine;
};

}  // namespace

Machine& Machine::own() {
  auto& state = os::per_process<Own>();
  std::call_once(state.started, [&] {
    state.driver = make_cuda_driver();
    state.machine = std::make_unique<Machine>(*state.driver);
  });
  return *state.machine;
}

[[gnu::weak]] Machine& Machine::current() { return own(); }

}  // namespace peerheap::peer
