#include "nccl/wait_policy.hpp"

#include <cstdlib>
#include <future>

#include "base/os/process.hpp"
#include "base/text.hpp"
#include "exec/cuda/gpu.hpp"
#include "peerheap/errors.hpp"

namespace peerheap::nccl {
namespace {

struct Background {
  std::atomic<int> threads = 0;
  std::atomic<int> stragglers = 0;
};

void wait_at_exit() {
  os::per_process<Background>().stragglers = 0;
  wait_for_background();
}

}  // namespace

void WaitPolicy::run(std::optional<int> gpu, std::function<void(CUstream_st*)> work) const {
  const auto outcome = std::make_shared<std::promise<void>>();
  std::future<void> done = outcome->get_future();
  std::thread thread = os::start_thread("peerheap-nccl", [gpu, outcome, work = std::move(work)] {
    try {
      gpu ? exec::run_on_own_stream(*gpu, work) : work(nullptr);
      outcome->set_value();
    } catch (const std::exception&) {
      outcome->set_exception(std::current_exception());
    }
  });
  try {
    const auto deadline = os::Clock::now() + timeout;
    while (done.wait_for(os::interrupt_period) != std::future_status::ready) {
      look_around();
      if (os::interrupted()) throw PeerLost(text("rank ", rank, " was interrupted in ", operation), rank, operation);
      if (os::Clock::now() < deadline) continue;
      throw Timeout(text("rank ", rank, " timed out after ", seconds(timeout), " in ", operation,
                         ", waiting for the other ranks inside NCCL"),
                    -1, operation);
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  done.get();
}

void run_in_background(std::optional<int> gpu, std::function<void()> work) noexcept {
  [[maybe_unused]] static const int registered = std::atexit(&wait_at_exit);
  auto& threads = os::per_process<Background>().threads;
  ++threads;
  try {
    os::start_thread("peerheap-nccl", [gpu, &threads, work = std::move(work)]() mutable {
      try {
        gpu ? exec::run_on_gpu_thread(*gpu, work) : work();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down
      }
      work = nullptr;
      --threads;
    }).detach();
  } catch (const std::exception&) {
    --threads;
  }
}

void wait_for_background() {
  auto& all = os::per_process<Background>();
  os::poll_for(std::chrono::seconds(2), [&] { return all.threads <= all.stragglers; });
  all.stragglers = all.threads.load();
}

}  // namespace peerheap::nccl
