#include "nccl/pending_comm.hpp"

namespace peerheap::nccl {

PendingComm::PendingComm(const Id& id, int rank, int size, std::optional<int> gpu) {
  run_in_background(gpu, [=, state = state_] {
    ncclComm* handle = nullptr;
    int result = Comm::start_joining(id, rank, size, &handle);
    os::poll_until([&] {
      return result != in_progress || state->dropped || library().ncclCommGetAsyncError(handle, &result) != success;
    });
    if (result == success) state->comm = std::make_shared<Comm>(handle, Comm::Purpose::hosts);
    state->ended = true;
    if (result != success && handle != nullptr) library().ncclCommAbort(handle);
  });
}

PendingComm::~PendingComm() {
  if (state_) state_->dropped = true;
}

}  // namespace peerheap::nccl
