// NCCL's types, as its releases up to 2.32 lay them out.
#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

#include "peerheap/peerheap.h"

struct ncclComm;           // NOLINT(readability-identifier-naming)
struct ncclWindow_vidmem;  // NOLINT(readability-identifier-naming)

namespace peerheap_nccl {

/// As ncclGetVersion gives it.
inline constexpr int newest_version = 23203;

enum class Result : int {  // NOLINT(performance-enum-size): it is NCCL's
  success,
  unhandled_cuda_error,
  system_error,
  internal_error,
  invalid_argument,
  invalid_usage,
  remote_error,
  in_progress,
  timeout
};

using Handle = ncclComm*;
using Window = ncclWindow_vidmem*;
using Stream = peerheap_stream;

struct UniqueId {
  std::array<char, 128> bytes;
};

/// The start of ncclConfig_t, which later releases extend.
struct Config {
  static constexpr unsigned initialized = 0xcafebeef;
  static constexpr int undefined = INT_MIN;

  std::size_t size = sizeof(Config);
  unsigned magic = initialized;
  unsigned version = 21801;
  int blocking = undefined;
  int cluster_size = undefined;
  int least_blocks = undefined;
  int most_blocks = undefined;
  const char* network = nullptr;
  int shares_resources = undefined;
  int traffic_class = undefined;
};

/// ncclCollConfig_t, which came with 2.32.
struct CallConfig {
  std::size_t size;
  unsigned magic;
  unsigned version;
  void* extensions;
  int least_blocks;
  int most_blocks;
  int switch_blocks;
  int cluster_size;
  const char* algorithms;
  int forces_algorithms;
  int block_policy;
  std::uint64_t profiler_tag;
  void* launch_event;
};

inline constexpr int no_color = -1;
inline constexpr int shrink_aborts = 1;
inline constexpr int symmetric_window = 1;

/// Our handles are odd numbers, so they differ from the addresses that NCCL gives, and are never reused.
inline bool is_ours(const void* handle) { return reinterpret_cast<std::uintptr_t>(handle) % 2 != 0; }

template <class Pointer>
Pointer handle_for(std::uintptr_t number) {
  return reinterpret_cast<Pointer>((2 * number) + 1);
}

}  // namespace peerheap_nccl
