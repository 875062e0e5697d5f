#pragma once

#include <optional>

#include "bootstrap/host_group.hpp"
#include "exec/cuda/gpu.hpp"
#include "memory/backend.hpp"
#include "peerheap/options.hpp"
#include "runtime/placement.hpp"
#include "tuning/cost_model.hpp"
#include "tuning/tuning_file.hpp"

namespace peerheap::runtime {

inline constexpr int default_gpu_blocks = 32;

/// Whether a communicator times its links at its start.
enum class Measuring : std::uint8_t { never, real_links, always };

/// A rank's options with the defaults filled in, and its place on the machine. `split` and `shrink` pass it on, since
/// the ranks of other communicators are still there.
struct Topology {
  CommunicatorOptions options;
  std::optional<exec::Gpu> gpu{};
  Neighbours neighbours{};
  Link link = Link::cpu;
  tuning::LinkSpeed speed = tuning::costs_of(link).speed;
  Measuring measuring = Measuring::never;
  std::string link_fault{};  // why the memory is pinned, where the user did not ask for that
  tuning::Tuning tuning{};
  int block_budget = 1;

  [[nodiscard]] std::optional<int> ordinal() const { return gpu ? std::optional(gpu->ordinal) : std::nullopt; }
  [[nodiscard]] memory::Kind memory_kind() const { return {options.memory, ordinal()}; }
  [[nodiscard]] RankProfile profile() const;
  [[nodiscard]] bool wants_measuring() const;

  /// Only the options and the GPU. Local.
  static Topology choose(const CommunicatorOptions& options, int rank, int local_rank);

  /// Collective. Fails on all ranks or none.
  static Topology survey(bootstrap::HostGroup& host_group, const CommunicatorOptions& options);

  /// Sets the link, and with it the memory, by this host group's ranks alone. Collective. Fails on all ranks or none.
  void find_links(bootstrap::HostGroup& host_group, const char* operation);
};

/// Options whose handlers print to standard error.
CommunicatorOptions default_handlers(int rank);

/// The given timeout, or the default. Throws InvalidArgument if it is out of range.
os::Duration resolve_timeout(std::optional<os::Duration> given);

/// As `peerheap::current_gpu`.
std::optional<int> default_gpu();

}  // namespace peerheap::runtime
