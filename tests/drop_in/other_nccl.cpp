// Stands for NVIDIA's library behind the drop-in. It sums floats on the CPU, and adds 1000 so that a test can tell.
// Like NVIDIA's, it calls some of its own public functions by name.
#include <atomic>
#include <functional>
#include <future>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "../../adapters/nccl/abi.hpp"

using peerheap_nccl::Config;
using peerheap_nccl::Result;
using peerheap_nccl::UniqueId;

namespace {

std::atomic<int> open_comms = 0;
std::atomic<int> made_comms = 0;
thread_local int depth = 0;
thread_local std::vector<std::function<void()>> deferred;

Result run_deferred() {
  if (depth != 0) return Result::success;
  for (const auto& call : std::exchange(deferred, {})) call();
  return Result::success;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)

struct ncclComm {
  /// Runs in the background, unless the communicator blocks.
  Result set_up(std::function<void()> work) {
    job = std::async(std::launch::async, std::move(work));
    if (blocking) job.wait();
    return blocking ? Result::success : Result::in_progress;
  }

  bool blocking;
  peerheap_comm* core = nullptr;
  std::atomic<bool> aborted = false;
  std::future<void> job{};
};

extern "C" {

int otherNcclOpenComms() { return open_comms; }
int otherNcclMadeComms() { return made_comms; }

Result ncclGetVersion(int* version) { return *version = 29999, Result::success; }
const char* ncclGetLastError(ncclComm* /*comm*/) { return "the other library has only sums"; }

Result ncclGetUniqueId(UniqueId* id) {
  *id = {};
  ("other " + std::to_string(std::random_device()())).copy(id->bytes.data(), id->bytes.size());
  return Result::success;
}

Result ncclCommInitRankConfig(ncclComm** made, int size, UniqueId id, int rank, Config* config) {
  ncclComm* comm = *made = new ncclComm{config->blocking != 0};
  ++open_comms, ++made_comms;
  return comm->set_up([=] {
    const auto give_up = [](void* self) { return static_cast<ncclComm*>(self)->aborted.load(); };
    peerheap_comm_from_name(id.bytes.data(), rank, size, give_up, comm, nullptr, &comm->core);
  });
}

/// For one rank.
Result ncclCommInitAll(ncclComm** made, int /*size*/, const int* /*gpus*/) {
  UniqueId id{};
  Config config;
  ncclGetUniqueId(&id);
  return std::string(id.bytes.data()).starts_with("other") ? ncclCommInitRankConfig(made, 1, id, 0, &config)
                                                           : Result::internal_error;
}

Result ncclCommSplit(ncclComm* comm, int color, int key, ncclComm** made, Config* config) {
  ++open_comms, ++made_comms;
  return comm->set_up([=, blocking = config != nullptr ? config->blocking != 0 : comm->blocking] {
    auto* child = new ncclComm{blocking};
    peerheap_comm_split(comm->core, color, key, &child->core);
    *made = child;
  });
}

Result ncclCommGetAsyncError(ncclComm* comm, Result* state) {
  const bool busy = comm->job.valid() && comm->job.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  return *state = busy ? Result::in_progress : Result::success, Result::success;
}

Result ncclCommAbort(ncclComm* comm) {
  deferred.emplace_back([=] {
    comm->aborted = true;
    comm->job = {};
    peerheap_comm_destroy(comm->core);
    delete comm;
    --open_comms;
  });
  return run_deferred();
}

Result ncclCommDestroy(ncclComm* comm) { return ncclCommAbort(comm); }

Result ncclGroupStart() { return ++depth, Result::success; }

Result ncclGroupEnd() { return --depth, run_deferred(); }

Result ncclAllReduce(const void* in, void* out, std::size_t count, int /*type*/, int op, ncclComm* comm,
                     void* /*stream*/) {
  if (op != 0) return Result::invalid_argument;
  deferred.emplace_back([=] {
    peerheap_all_reduce(comm->core, in, out, count, PEERHEAP_FLOAT32, PEERHEAP_SUM, nullptr, nullptr);
    *static_cast<float*>(out) += 1000;
  });
  return run_deferred();
}

/// It tells whether the communicator blocks.
Result ncclDevCommCreate(ncclComm* comm, const void* /*requirements*/, int* made) {
  return *made = comm->blocking ? 1 : 0, Result::success;
}
}

// NOLINTEND(readability-identifier-naming)
