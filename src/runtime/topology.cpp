#include "runtime/topology.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "base/os/process.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "exec/host/host_executor.hpp"
#include "kernel/workspace.hpp"
#include "nccl/library.hpp"
#include "peer/link_probe.hpp"
#include "peer/machine.hpp"

namespace peerheap::ops {
namespace {

using bootstrap::Part;

constexpr std::chrono::duration<double> shortest_timeout{0.001};
constexpr std::chrono::duration<double> longest_timeout{1e9};

Memory resolve_memory(const CommunicatorOptions& options) {
  if (!is_known(options.memory)) throw InvalidArgument("memory is not one of the kinds of Memory");
  if (options.memory != Memory::automatic) return options.memory;
  const std::string name = os::env("PEERHEAP_MEMORY").value_or(to_string(Memory::automatic));
  for (const Memory memory : {Memory::cuda, Memory::pinned, Memory::host, Memory::nccl}) {
    if (name == to_string(memory)) return memory;
  }
  if (name != to_string(Memory::automatic)) {
    throw InvalidArgument(text("PEERHEAP_MEMORY is \"", name, "\", and must be cuda, pinned, host, nccl or automatic"));
  }
  return options.gpu || exec::gpu_count() > 0 ? Memory::cuda : Memory::host;
}

void print(int rank, const char* level, const std::string& message) {
  (void)std::fputs(text("peerheap: rank ", rank, ": ", level, ": ", message, '\n').c_str(), stderr);
}

bool runs_on_cpu(Memory memory) {
  // Without a GPU, that is the better thing to be told than what NCCL lacks.
  const bool may_stand_in = memory == Memory::nccl && os::env("PEERHEAP_NCCL_LIBRARY");
  return memory == Memory::host || (may_stand_in && nccl::library().works_on_host_memory);
}

CommunicatorOptions with_defaults(CommunicatorOptions options, int rank) {
  const bool chosen = options.memory != Memory::automatic || os::env("PEERHEAP_MEMORY");
  options.memory = resolve_memory(options);
  const bool cpu = runs_on_cpu(options.memory);
  if (cpu && options.gpu) throw InvalidArgument("a GPU was named, but host memory runs on the CPU");
  if (options.max_blocks < 0)
    throw InvalidArgument(text("max_blocks is ", options.max_blocks, ", and cannot be negative"));
  if (options.max_blocks == 0)
    options.max_blocks =
        cpu ? 1 : os::env_integer("PEERHEAP_MAX_BLOCKS", 1, protocol::block_limit).value_or(default_gpu_blocks);
  if (options.workspace_bytes == 0) options.workspace_bytes = cpu ? 4 * mib : 48 * mib;
  if (options.workspace_bytes < mib || options.workspace_bytes > protocol::workspace_limit) {
    throw InvalidArgument(text("workspace_bytes is ", options.workspace_bytes, ", and must be from ", mib, " to ",
                               protocol::workspace_limit));
  }
  if (!options.on_error) options.on_error = default_handlers(rank).on_error;
  if (!options.on_warning) options.on_warning = default_handlers(rank).on_warning;
  if (!chosen && rank == 0 && exec::overlooks_gpus())
    options.on_warning("this machine has a GPU, but the ranks run on the CPU, since " + exec::why_no_gpu());
  return options;
}

/// Rank 0 reads the file, since all must choose alike.
Tuning share_tuning(bootstrap::Team& team, const Site& site) {
  const auto parts = team.agree("init", [&] {
    if (team.rank() != 0) return Part{};
    std::string warning;
    const Tuning tuning = load_tuning(site.gpu ? std::optional(site.gpu->name) : std::nullopt, warning);
    if (!warning.empty()) site.options.on_warning(warning);
    return Part{tuning.format()};
  });
  return Tuning::parse(parts.front().bytes);
}

CudaSettings cuda_settings() {
  return {.connections = exec::work_queues(),
          .launches_block = os::env("CUDA_LAUNCH_BLOCKING").value_or("0") != "0",
          .loads_lazily = exec::loads_kernels_lazily()};
}

}  // namespace

CommunicatorOptions default_handlers(int rank) {
  return {.on_error = [rank](const Error& error) { print(rank, "error", error.what()); },
          .on_warning = [rank](const std::string& message) { print(rank, "warning", message); }};
}

os::Duration resolve_timeout(std::optional<os::Duration> given) {
  const auto in_range = [](std::chrono::duration<double> value) {
    return value >= shortest_timeout && value <= longest_timeout;
  };
  const auto range = [] { return text("from ", seconds(shortest_timeout), " to ", seconds(longest_timeout)); };
  if (given) {
    if (!in_range(*given)) throw InvalidArgument(text("the timeout is ", seconds(*given), ", and must be ", range()));
    return *given;
  }
  const std::string setting = os::env("PEERHEAP_TIMEOUT").value_or("600");
  double number = 0;
  const auto [stop, error] = std::from_chars(setting.data(), setting.data() + setting.size(), number);
  const std::chrono::duration<double> timeout(number);
  if (error != std::errc() || *stop != '\0' || !std::isfinite(number) || !in_range(timeout)) {
    throw InvalidArgument(text("PEERHEAP_TIMEOUT is \"", setting, "\", and must be a number of seconds, ", range()));
  }
  return std::chrono::round<os::Duration>(timeout);
}

Site Site::choose(const CommunicatorOptions& options, int rank, int seat) {
  Site site{with_defaults(options, rank)};
  if (!runs_on_cpu(site.options.memory)) site.gpu = exec::open_gpu(options.gpu, seat);
  return site;
}

RankProfile Site::profile() const {
  const exec::Gpu own = gpu.value_or(exec::Gpu{});
  return {options.memory, options.workspace_bytes, options.max_blocks, os::process_token(),
          own.uuid,       own.multiprocessors,     own.under_mps};
}

Site Site::survey(bootstrap::Team& team, const CommunicatorOptions& options) {
  Site site;
  std::vector<RankProfile> ranks;
  for (const Part& part : team.agree("init", [&] {
         site = choose(options, team.name(), team.rank());
         return Part{site.profile().encode()};
       })) {
    ranks.push_back(RankProfile::decode(part.bytes));
  }
  check_same_options(ranks, team.rank());
  site.neighbours = Neighbours::of(ranks, team.rank());
  site.tuning = share_tuning(team, site);
  if (!site.gpu) {
    site.block_budget = exec::HostExecutor::max_blocks;
    return site;
  }

  site.block_budget = ops::block_budget(ranks);
  team.together("init", [&] {
    for (const auto& warning : check_sharing(ranks, team.rank(), cuda_settings())) site.options.on_warning(warning);
  });
  return site;
}

void Site::find_links(bootstrap::Team& team, const char* operation) {
  if (!gpu) return;
  const bool had_fallen = !link_fault.empty();
  const bool proved = row_of(link)->is_direct;
  link = Link::pinned;
  if (options.memory == Memory::pinned && !had_fallen) return;
  const LinkProof proof =
      (proved ? rate_links : prove_links)(team, operation, peer::Machine::current().driver, gpu->ordinal);
  link = proof.slowest;
  link_fault = proof.fault.empty() ? "" : text(proof.fault, ". To avoid that, ", proof.remedy);
  if (options.memory != Memory::nccl) options.memory = link_fault.empty() ? Memory::cuda : Memory::pinned;
  if (link_fault.empty() || had_fallen) return;
  if (options.memory == Memory::nccl) throw Error("nccl memory needs working links, and " + link_fault, -1, operation);
  team.together(operation, [&] {
    if (team.rank() == 0)
      options.on_warning("all ranks communicate through pinned host memory, which is slower, because " + link_fault);
  });
}

}  // namespace peerheap::ops
