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

namespace peerheap::runtime {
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
        cpu ? 1 : os::env_integer("PEERHEAP_MAX_BLOCKS", 1, kernel::block_limit).value_or(default_gpu_blocks);
  if (options.workspace_bytes == 0) options.workspace_bytes = cpu ? 4 * mib : 48 * mib;
  if (options.workspace_bytes < mib || options.workspace_bytes > kernel::workspace_limit) {
    throw InvalidArgument(text("workspace_bytes is ", options.workspace_bytes, ", and must be from ", mib, " to ",
                               kernel::workspace_limit));
  }
  if (!options.on_error) options.on_error = default_handlers(rank).on_error;
  if (!options.on_warning) options.on_warning = default_handlers(rank).on_warning;
  if (!chosen && rank == 0 && exec::overlooks_gpus())
    options.on_warning("this machine has a GPU, but the ranks run on the CPU, since " + exec::why_no_gpu());
  return options;
}

/// Rank 0 reads the file, since all must choose alike.
tuning::Tuning share_tuning(bootstrap::HostGroup& host_group, const Topology& topology) {
  const auto parts = host_group.agree("init", [&] {
    if (host_group.rank() != 0) return Part{};
    std::string warning;
    const tuning::Tuning tuning =
        tuning::load_tuning(topology.gpu ? std::optional(topology.gpu->name) : std::nullopt, warning);
    if (!warning.empty()) topology.options.on_warning(warning);
    return Part{tuning.format()};
  });
  return tuning::Tuning::parse(parts.front().bytes);
}

/// If ranks ask for different things, `never` wins, and then `always`.
Measuring agree_on_measuring(bootstrap::HostGroup& host_group, std::span<const RankProfile> ranks) {
  const auto parts =
      host_group.agree("init", [] { return Part{text(os::env_integer("PEERHEAP_MEASURE_LINKS", 0, 1).value_or(-1))}; });
  if (std::ranges::count(parts, "0", &Part::bytes) != 0) return Measuring::never;
  if (std::ranges::count(parts, "1", &Part::bytes) != 0) return Measuring::always;
  return take_turns(ranks) ? Measuring::never : Measuring::real_links;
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

Topology Topology::choose(const CommunicatorOptions& options, int rank, int local_rank) {
  Topology topology{with_defaults(options, rank)};
  if (!runs_on_cpu(topology.options.memory)) topology.gpu = exec::open_gpu(options.gpu, local_rank);
  return topology;
}

RankProfile Topology::profile() const {
  const exec::Gpu own = gpu.value_or(exec::Gpu{});
  return {options.memory, options.workspace_bytes, options.max_blocks, os::process_token(),
          own.uuid,       own.multiprocessors,     own.under_mps};
}

Topology Topology::survey(bootstrap::HostGroup& host_group, const CommunicatorOptions& options) {
  Topology topology;
  std::vector<RankProfile> ranks;
  for (const Part& part : host_group.agree("init", [&] {
         topology = choose(options, host_group.name(), host_group.rank());
         return Part{topology.profile().encode()};
       })) {
    ranks.push_back(RankProfile::decode(part.bytes));
  }
  check_same_options(ranks, host_group.rank());
  topology.neighbours = Neighbours::of(ranks, host_group.rank());
  topology.tuning = share_tuning(host_group, topology);
  topology.measuring = agree_on_measuring(host_group, ranks);
  if (!topology.gpu) {
    topology.block_budget = exec::HostExecutor::max_blocks;
    return topology;
  }

  topology.block_budget = runtime::block_budget(ranks);
  host_group.together("init", [&] {
    for (const auto& warning : check_sharing(ranks, host_group.rank(), cuda_settings()))
      topology.options.on_warning(warning);
  });
  return topology;
}

void Topology::find_links(bootstrap::HostGroup& host_group, const char* operation) {
  if (!gpu) return;
  const bool had_fallen = !link_fault.empty();
  const bool probed_before = row_of(link)->is_direct;
  link = Link::pinned;
  if (options.memory == Memory::pinned && !had_fallen) return;
  const peer::LinkProbe probed = (probed_before ? peer::rate_links : peer::probe_links)(
      host_group, operation, peer::Machine::current().driver, gpu->ordinal);
  link = probed.slowest;
  link_fault = probed.fault.empty() ? "" : text(probed.fault, ". To avoid that, ", probed.remedy);
  if (options.memory != Memory::nccl) options.memory = link_fault.empty() ? Memory::cuda : Memory::pinned;
  if (link_fault.empty() || had_fallen) return;
  if (options.memory == Memory::nccl) throw Error("nccl memory needs working links, and " + link_fault, -1, operation);
  host_group.together(operation, [&] {
    if (host_group.rank() == 0)
      options.on_warning("all ranks communicate through pinned host memory, which is slower, because " + link_fault);
  });
}

bool Topology::wants_measuring() const {
  return measuring == Measuring::always ||
         (measuring == Measuring::real_links && link != Link::same_gpu && link != Link::cpu);
}

std::optional<int> default_gpu() {
  return runs_on_cpu(resolve_memory({})) ? std::nullopt : std::optional(exec::current_ordinal());
}

}  // namespace peerheap::runtime
