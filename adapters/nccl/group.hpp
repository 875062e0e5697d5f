// The calling thread's group. Between ncclGroupStart and ncclGroupEnd, calls are kept, and the end runs them together.
#pragma once

#include <vector>

#include "comm.hpp"

namespace peerheap_nccl {

void start_group();
Result end_group();
[[nodiscard]] bool in_group();

/// A call within the group has failed, so its end runs nothing and fails too.
void fail_group(const std::exception_ptr& failure) noexcept;

/// Before a call of NVIDIA's library, opens this thread's groups there too.
void open_real_groups();

void defer_collective(Comm& comm, std::function<void()> enqueue);
void defer_message(Comm& comm, const peerheap_message& message, Stream stream);

template <class Enqueue>
void submit_collective(Comm& comm, const Enqueue& enqueue) {
  (void)comm.usable_core();
  in_group() ? defer_collective(comm, enqueue) : enqueue();
}

/// Posts them as one batch, and makes the stream wait for it.
void exchange(const Comm& comm, const std::vector<peerheap_message>& messages, Stream stream);

/// A call that waits for peers on the host.
struct SetUp {
  std::shared_ptr<Comm> comm;  // which decides whether it blocks; aborting it ends the call
  std::function<void()> work;
  std::shared_ptr<Comm> child{};  // that it makes
};

/// Gives `in_progress` if it goes on in the background.
Result submit_set_up(SetUp set_up);

}  // namespace peerheap_nccl
