// A rank that `shrink` has dropped may be alive, and wake in the middle of a write to the survivors' buffers. Its
// mappings cannot be taken from it. So each survivor copies its part of every window to new memory, and all survivors
// map that at the old addresses.
#pragma once

#include <span>
#include <vector>

#include "bootstrap/host_group.hpp"
#include "exec/executor.hpp"
#include "memory/backend.hpp"

namespace peerheap::heap {

/// A window of some communicator, for as long as anything keeps it mapped.
struct KnownWindow {
  std::uint64_t id;          // the same on all ranks that have it
  std::vector<int> members;  // whose parts it has, by their numbers in the whole job
  std::weak_ptr<std::byte> first;
  std::size_t bytes;
  std::byte* block;  // the second address of this rank's part, if that is a pool's
};

/// Whether anything but a stream may still read or write that memory.
using InUse = bool (*)(std::span<const std::byte>);

/// Collective over `survivors`. It does nothing if all dropped ranks have ended, or if any survivor has no `backend`.
void relocate(const std::vector<KnownWindow>& windows, const bootstrap::HostGroup& before,
              bootstrap::HostGroup& survivors, memory::Backend* backend, exec::Executor& executor, InUse in_use);

}  // namespace peerheap::heap
