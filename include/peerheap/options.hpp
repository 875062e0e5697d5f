#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "peerheap/errors.hpp"

namespace peerheap {

/// Where symmetric memory lives. `host` runs operations on the CPU, the others on a GPU.
enum class Memory : std::uint8_t {
  automatic,  ///< PEERHEAP_MEMORY if it is set; else `cuda` if there is a GPU, and `host` if not
  cuda,       ///< GPU memory, mapped into every peer
  pinned,     ///< shared host memory, mapped into every GPU: for GPUs without working peer access
  host,       ///< shared host memory
  nccl,       ///< GPU memory in NCCL's windows, which NCCL's own kernels can use too: see nccl.hpp
};

const char* to_string(Memory memory) noexcept;

/// `memory`, `max_blocks` and `workspace_bytes` must be the same on all ranks.
struct CommunicatorOptions {
  /// The deadline of every wait. The default is PEERHEAP_TIMEOUT seconds, or else 10 minutes.
  std::optional<std::chrono::milliseconds> timeout{};

  Memory memory = Memory::automatic;

  /// The CUDA device. The default is the calling thread's, if it has used CUDA already. Otherwise it is the rank's
  /// number on its machine modulo the visible GPUs, which then becomes the thread's current device.
  std::optional<int> gpu{};

  /// The most blocks that an operation takes, or threads on the CPU. 0 means 1 on the CPU, and on a GPU
  /// PEERHEAP_MAX_BLOCKS or else 32.
  int max_blocks = 0;

  /// Each rank's room for messages in flight, from 1 MiB to 2 GiB. Larger messages go through in pieces.
  /// 0 means 48 MiB on a GPU and 4 MiB on the CPU.
  std::size_t workspace_bytes = 0;

  /// Lets a kernel be set up while the one before it still runs, on sm_90 and later. Stream order holds either way.
  bool dependent_launch = true;

  /// Ranks with different values count as being on different machines, which lets one machine stand in for several.
  /// The default is PEERHEAP_HOST_ID. NCCL has its own, NCCL_HOSTID.
  std::optional<std::string> host_id{};

  /// Called once, from any thread, when the communicator fails. It must not use or destroy the communicator.
  /// The default prints to standard error, and takes over for work that outlives the communicator.
  std::function<void(const Error&)> on_error{};

  /// Called during set-up about settings that will make the job crawl, and later, from any thread, with who waits for
  /// whom once a wait has lasted a minute. The default prints to standard error.
  std::function<void(const std::string&)> on_warning{};

  /// Takes a process that ends without closing for one that has left: it is a failure only once a rank waits for it.
  /// Otherwise its end fails the communicator at once.
  bool tolerate_exits = false;
};

}  // namespace peerheap
